"""Scoring a run's frozen policies on later logs. The run's own stages stay as they are."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from lowtail.config.ingest import IngestSettings
from lowtail.config.settings import Settings
from lowtail.errors import InputError
from lowtail.ingest import read_later_logs, source_digest
from lowtail.stages import evaluate
from lowtail.stages.context import Context
from lowtail.stages.pipeline import Listener
from lowtail.stages.workers import one_core_each
from lowtail.store.files import write_json
from lowtail.store.run_folder import RunFolder

LATER = "later"


def judge_later_logs(
    path: str | os.PathLike[str], source: object, given: Mapping[str, Any], listener: Listener
) -> dict[str, Any]:
    """The summary's `policies` and verdicts on `source`, also saved under RUN/later/."""
    with RunFolder.open(path) as run, one_core_each():
        for stage in (*evaluate.AFTER, *(s for s in evaluate.OPTIONAL if s in run.records)):
            run.require(stage)
        digest, first = source_digest(source), run.records["ingest"].params
        if digest == first["logs"]:
            raise InputError("These are the logs that the run learned from. Give --on later ones.")
        settings = Settings.merged(run.settings, given)
        context = Context(run, settings, listener.progressed)
        roles = IngestSettings(**settings.of(IngestSettings))
        later = read_later_logs(source, roles, context.schema, context.objective)
        listener.started("evaluate")
        result, _ = evaluate.judge(context, later)
        file = run.path / LATER / f"{digest[:12]}.json"
        data = {"rows": len(later), "episodes": len(later.first_rows)}
        summary = {"file": str(file), "data": data, "objective": run.summary["objective"]}
        file.parent.mkdir(exist_ok=True)
        write_json(file, summary | result.summary)
        return summary | result.summary

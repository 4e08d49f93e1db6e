"""How a run folder looks in MLflow: a parent run, a child for each stage, a run for each policy.

Each MLflow run carries a key made from its contents, and is marked finished last. So mirroring
again skips what is complete and resumes what is not.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow.entities import Dataset, DatasetInput, Metric, Param, Run
from mlflow.utils.validation import (
    MAX_DATASET_DIGEST_SIZE,
    MAX_ENTITY_KEY_LENGTH,
    MAX_PARAM_VAL_LENGTH,
    MAX_TAG_VAL_LENGTH,
)

from lowtail.adapters.mlflow_client import Connection
from lowtail.adapters.tracking_store import VIEW, Receipt, experiment_name, identity, state
from lowtail.store.files import digest
from lowtail.store.records import StageRecord
from lowtail.store.run_reader import SETTINGS, SUMMARY, RunReader

FOLDER_TAG, KEY_TAG, CURRENT_TAG = "lowtail.folder_id", "lowtail.key", "lowtail.current"
NOT_UPLOADED = "transitions"
"""The dataset stays in the run folder; MLflow gets its digest."""


@dataclass(frozen=True)
class _Entry:
    """One MLflow run to be."""

    name: str
    record: StageRecord
    params: dict[str, Any]
    tags: dict[str, str]
    series: dict[str, list[Any]] = field(default_factory=dict)  # a single figure is one point

    @property
    def key(self) -> str:
        return digest([self.name, self.record.fingerprint, self.record.outputs, self.params])[:32]


class Mirror:
    """Brings a store up to date with one run folder."""

    def __init__(self, connection: Connection, run_path: Path) -> None:
        self._connection, self._call, self._path = connection, connection.call, run_path
        self._experiment = connection.experiment(experiment_name())
        self._folder_id = identity(RunReader(run_path))
        self._state = ""
        self.omissions: list[str] = []

    def update(self) -> None:
        """Mirror the stages that have finished. A damaged file may since have been repaired."""
        run = RunReader(self._path)
        if not run.records or (state(run) == self._state and not self.omissions):
            return
        try:
            run_ids = self._write(run)
        except Exception:
            if state(RunReader(self._path)) == state(run):
                raise
            return  # a stage was replaced under us, and another request is on its way
        self._state = state(run)
        Receipt(
            store=self._connection.store.name,
            experiment=self._experiment.name,
            experiment_id=self._experiment.experiment_id,
            state=self._state,
            run_ids=run_ids,
        ).write(self._path)

    def _write(self, run: RunReader) -> list[str]:
        self.omissions.clear()
        existing = {found.data.tags[KEY_TAG]: found for found in self._search()}
        started = min(record.started for record in run.records.values())
        parent = existing.pop("parent", None) or self._create(
            self._path.name, "parent", started, {}
        )
        run_ids = [parent.info.run_id]
        for entry in _entries(run, parent.info.run_id):
            found = existing.pop(entry.key, None)
            found = found or self._create(entry.name, entry.key, entry.record.started, entry.tags)
            self._mark(found, current=True)
            if found.info.status != "FINISHED":
                self._fill(found, entry)
            run_ids.append(found.info.run_id)
        for outdated in existing.values():
            self._mark(outdated, current=False)
        self._call("log_dict", parent.info.run_id, run.summary, SUMMARY)
        self._call("log_dict", parent.info.run_id, run.settings, SETTINGS)
        self._call("set_terminated", parent.info.run_id)
        self._save_view(run)
        return run_ids

    def _search(self) -> Iterator[Run]:
        token, condition = None, f"tags.`{FOLDER_TAG}` = '{self._folder_id}'"
        while True:
            ids = [self._experiment.experiment_id]
            page = self._call("search_runs", ids, condition, page_token=token)
            yield from page
            if not (token := page.token):
                return

    def _create(self, name: str, key: str, started: float, tags: dict[str, str]) -> Run:
        tags = {_name(tag): value[:MAX_TAG_VAL_LENGTH] for tag, value in tags.items()} | {
            FOLDER_TAG: self._folder_id,
            KEY_TAG: key,
            CURRENT_TAG: "true",
            "lowtail.run": self._path.name,
            "mlflow.source.name": str(self._path),
            "mlflow.source.type": "LOCAL",
        }
        experiment_id = self._experiment.experiment_id
        return self._call("create_run", experiment_id, int(1000 * started), tags, name)

    def _mark(self, found: Run, current: bool) -> None:
        """Say whether an MLflow run still describes the run folder."""
        if found.data.tags.get(CURRENT_TAG) != json.dumps(current):
            self._call("set_tag", found.info.run_id, CURRENT_TAG, json.dumps(current))
        if not current and found.info.status == "RUNNING":
            self._call("set_terminated", found.info.run_id, "KILLED")

    def _fill(self, found: Run, entry: _Entry) -> None:
        """Log an entry. Its points all bear the run's start time, so MLflow ignores repeats."""
        run_id, record = found.info.run_id, entry.record
        ended = int(1000 * (record.started + record.seconds))
        params = [Param(name, text) for name, text in dict(_flatten(entry.params)).items()]
        metrics = [
            Metric(_name(name), value, found.info.start_time, step)
            for name, values in entry.series.items()
            for step, value in enumerate(values)
            if value is not None and math.isfinite(value)
        ]
        size = 100 * len(metrics)
        self._call("log_batch", run_id, metrics, params, synchronous=True, size=size)
        if record.dataset_digest:
            source = json.dumps({"uri": (self._path / NOT_UPLOADED).as_uri()})
            short = record.dataset_digest[:MAX_DATASET_DIGEST_SIZE]
            dataset = Dataset(self._path.name, short, "local", source)
            self._call("log_inputs", run_id, [DatasetInput(dataset)])
        if "lowtail.policy" in entry.tags or self._upload(run_id, record):
            self._call("set_terminated", run_id, "FINISHED", ended)

    def _upload(self, run_id: str, record: StageRecord) -> bool:
        """Log a stage's files and figures. Gives whether they all arrived."""
        before = len(self.omissions)
        for file in record.files:
            parts = PurePosixPath(file.path).parts
            if parts[0] == NOT_UPLOADED:
                continue
            if not file.is_intact(self._path):
                self.omissions.append(f"{file.path} is missing or damaged")
                continue
            folder = "/".join(parts[:-1]) or None
            self._call("log_artifact", run_id, str(self._path / file.path), folder, size=file.size)
        for name, svg in self._figures(record.stage).items():
            self._call("log_text", run_id, svg, f"figures/{_name(name)}.svg", size=len(svg))
        return len(self.omissions) == before

    def _figures(self, stage: str) -> dict[str, str]:
        try:
            from lowtail.report.figures import stage_figures

            return stage_figures(self._path, stage)
        except Exception as error:  # a figure must not cost the later stages their record
            self.omissions.append(f"the figures of {stage} could not be drawn ({error!r})")
            return {}

    def _save_view(self, run: RunReader) -> None:
        """Save the view that our links open, since MLflow's own hides every metric."""
        tag = f"mlflow.sharedViewState.{VIEW}"
        columns = [
            f"{'tags' if isinstance(value, str) else 'metrics'}.`{_name(name)}`"
            for record in run.records.values()
            for figures in record.policies.values()
            for name, value in figures.items()
            if name in ("verdict", "recommended", "cvar", "cvar_low", "cvar_high", "mean")
        ]
        if columns or tag not in self._experiment.tags:
            columns += ["params.`tau`", "tags.`lowtail.run`", f"tags.`{CURRENT_TAG}`"]
            view = json.dumps({"selectedColumns": list(dict.fromkeys(columns))})
            self._call("set_experiment_tag", self._experiment.experiment_id, tag, view)


def _entries(run: RunReader, parent_id: str) -> Iterator[_Entry]:
    """Stages nest under the parent. Policies do not, as the runs table folds nested runs away."""
    settings: dict[str, Any] = {}
    for stage, record in run.records.items():
        dataset = {"dataset_digest": record.dataset_digest} if record.dataset_digest else {}
        settings |= record.params | dataset
        tags = {"mlflow.parentRunId": parent_id, "lowtail.stage": stage}
        if record.notes:
            tags["mlflow.note.content"] = "\n".join(f"    {line}" for line in _lines(record.notes))
        figures = {"seconds": record.seconds} | record.metrics
        series = {name: [value] for name, value in figures.items()} | record.curves
        yield _Entry(stage, record, record.params | dataset, tags, series)
        for policy, facts in record.policies.items():
            words = {name: fact for name, fact in facts.items() if isinstance(fact, str)}
            numbers = {name: [fact] for name, fact in facts.items() if name not in words}
            words["lowtail.policy"] = policy
            yield _Entry(policy, record, settings | {"policy": policy}, words, numbers)


def _lines(notes: list[str]) -> list[str]:
    """Notes quote the user's own labels, so each line is indented: Markdown leaves code alone."""
    return "\n\n".join(notes).splitlines()


def _flatten(params: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in params.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield _name(prefix + name), text[:MAX_PARAM_VAL_LENGTH]


def _name(text: str) -> str:
    """A name that MLflow accepts. One that had to change gets a suffix, to stay distinct."""
    parts = [re.sub(r"[^\w.\- ]|^\.|^$", "_", part) for part in text.split("/")]
    name = "/".join(parts)[: MAX_ENTITY_KEY_LENGTH - 7]
    return name if name == text else f"{name}_{digest(text)[:6]}"

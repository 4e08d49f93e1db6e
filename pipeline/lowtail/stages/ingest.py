"""The ingest stage: the user's logs to a dataset of transitions."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from lowtail.config.ingest import IngestSettings
from lowtail.config.settings import Settings
from lowtail.ingest import ingest_logs, source_digest
from lowtail.ingest.peers import Each
from lowtail.store.dataset import TRANSITIONS, write_manifest
from lowtail.store.records import StageResult


def params(source: object, settings: Settings) -> dict[str, Any]:
    return settings.of(IngestSettings) | {"logs": source_digest(source)}


def work(source: object, settings: Settings, folder: Path, *, each: Each = map) -> StageResult:
    """`each` runs the jobs. Wherever it does, they must see `folder` and the logs' files."""
    roles = IngestSettings(**settings.of(IngestSettings))
    dataset = ingest_logs(source, roles, folder / TRANSITIONS, each)
    objective = asdict(dataset.objective) | {"sense": dataset.schema.sense}
    return StageResult(
        metrics={name: dataset.summary[name] for name in ("rows", "episodes")},
        summary={"data": dataset.summary, "objective": objective},
        notes=dataset.notes,
        dataset_digest=write_manifest(dataset, folder),
    )

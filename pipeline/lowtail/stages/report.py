"""The report stage: one self-contained page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lowtail.report.page import render
from lowtail.stages.context import Context
from lowtail.store.records import StageResult

AFTER = ("ingest", "fit", "plan", "coverage", "evaluate")
PAGE = "report.html"


def params(context: Context) -> dict[str, Any]:
    return {}


def work(context: Context, folder: Path) -> StageResult:
    (folder / PAGE).write_text(render(context.run), encoding="utf-8")
    return StageResult()

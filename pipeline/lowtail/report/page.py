"""The report page."""

from __future__ import annotations

from html import escape

from lowtail.report.wording import headline
from lowtail.store.run_reader import RunReader


def render(run: RunReader) -> str:
    return f"<!doctype html><meta charset=utf-8><h1>{escape(headline(run.summary))}</h1>"

"""The report page: one HTML file with no scripts and no outside requests."""

from __future__ import annotations

from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from lowtail.report import tables, wording
from lowtail.report.figures import STAGE_FIGURES, figures_of, read_returns
from lowtail.store.dataset import read_schema
from lowtail.store.records import LOGGED, PRIMARY
from lowtail.store.run_reader import RunReader


def render(run: RunReader) -> str:
    """The page of a run whose evaluate and coverage stages have finished."""
    summary, schema = run.summary, read_schema(run.path)
    figures = {
        name: svg
        for stage in STAGE_FIGURES
        for name, svg in figures_of(run, stage, schema.reward_name).items()
    }
    page = _environment().get_template("page.html")
    return page.render(
        summary | _comparison(summary, read_returns(run).get(LOGGED, [])),
        headline=wording.headline(summary, schema.reward_name),
        schema=schema,
        tau=summary["objective"]["tau"],
        tail=wording.tail(summary["objective"]["tau"]),
        checks=summary.get("evaluation"),
        departures=tables.departures(summary["coverage"]["regions"]),
        notes={stage: record.notes for stage, record in run.records.items()},
        figures=figures,
    )


def _comparison(summary: dict[str, Any], logged_returns: list[float]) -> dict[str, Any]:
    """The policies, and the one that the verdict is about."""
    rows, recommended = tables.policy_rows(summary), summary["recommended"]
    focus = rows[PRIMARY if recommended == LOGGED else recommended]
    key = wording.deciding_figure(focus)
    chance = rows[LOGGED]["worst_outcome_chance"] if LOGGED in rows else None
    self_check = summary.get("evaluation", {}).get("self_check", {})
    among_quantiles = (chance or 0) * len(logged_returns) >= 1
    return {
        "policies": rows,
        "practice": rows.get(LOGGED),
        "planned": rows[PRIMARY],
        "focus": focus,
        "key": key,
        "bars": tables.difference_bars(rows, key),
        "failed": any(not check["passed"] for check in self_check.values()),
        "costs_mean": key == "cvar" and _loses_mean(focus, summary["objective"]["sense"]),
        "blind": chance is not None,
        "worst_outcome": logged_returns[0] if among_quantiles else None,
    }


def _loses_mean(row: dict[str, Any], sense: str) -> bool:
    """Whether a policy with a better tail is estimated to have a worse mean."""
    difference = row["mean_difference"]["estimate"] or 0
    return row["verdict"] == "better" and (difference > 0 if sense == "cost" else difference < 0)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("lowtail.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template is rendered once, so folding constants only costs time
    )
    environment.filters |= {
        "number": wording.number,
        "rough": wording.rough,
        "percent": wording.percent,
        "parts": wording.parts,
        "figure": wording.figure,
        "policy": wording.title,
        "count": "{:,.0f}".format,
    }
    return environment

"""The bundled example: a simulated log of trade-credit decisions."""

from __future__ import annotations

from typing import Any

import polars as pl

from lowtail import sim
from lowtail.api import Location, given, run
from lowtail.stages.pipeline import Listener, Result

INTRODUCTION = (
    "SIMULATED data: a wholesaler sets payment terms for each customer, month by month. "
    "Generous terms earn more on average, and now and then lose a great deal."
)


def demo(out: Location, listener: Listener, settings: dict[str, Any]) -> Result:
    task = sim.demo(0)
    defaults = {"tau": task.tau, "baselines": "risk-neutral,bc", "baseline_updates": 1000}
    return run(pl.DataFrame(task.log(0)), out, listener=listener, **defaults | given(settings))

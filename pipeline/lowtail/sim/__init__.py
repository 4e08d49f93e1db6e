"""Simulated tasks whose best CVaR is known, for the demo, the tests and the benchmarks."""

from __future__ import annotations

from collections.abc import Callable

from lowtail.sim import hard_dynamics, hard_observations
from lowtail.sim.dynamics import Dynamics
from lowtail.sim.examples import demo, gamblers_ruin, placebo
from lowtail.sim.task import Actor, Columns, Task

TASKS: dict[str, Callable[[int], Task]] = {
    "demo": demo,
    "press": hard_observations.press,
    "campaign": hard_observations.campaign,
    "reactor": hard_observations.reactor,
    "clinic": hard_observations.clinic,
    "fishery": hard_dynamics.fishery,
    "reservoir": hard_dynamics.reservoir,
    "hedging": hard_dynamics.hedging,
    "quota": hard_dynamics.quota,
}
"""The benchmark. A seed varies the logging policy and any random structure of the task."""

__all__ = ["TASKS", "Actor", "Columns", "Dynamics", "Task", "demo", "gamblers_ruin", "placebo"]

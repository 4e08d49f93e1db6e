"""Whether a policy is better than current practice, and which to recommend."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lowtail.evaluation.assess import FEWEST_IN_TAIL, Assessment
from lowtail.evaluation.figures import Figure

Word = Literal["better", "worse", "cannot tell"]


@dataclass(frozen=True)
class Evidence:
    """What the logs can show about any policy."""

    practice: Assessment
    tau: float
    episodes: int  # independent ones: groups, where episodes are grouped
    bounds: tuple[float, float]  # what the rewards and the horizon allow
    resolution: float  # of the model's returns
    deterministic: bool  # current practice never takes two actions in one state
    observed: bool  # `practice` comes from logged returns, not from the model

    @property
    def worst_chance(self) -> float | None:
        """The chance of the worst return, where it is common enough to blind the CVaR."""
        values, chances = self.practice.returns, self.practice.chances
        blind = len(values) == 2 or chances[0] >= self.tau
        return float(chances[0]) if self.observed and blind and self.tau < 1 else None

    def valid(self, policy: Assessment) -> bool:
        """Whether both estimates are possible, give or take rounding and their own noise."""
        least, most = self.bounds
        return all(
            least - slack <= figure.value <= most + slack
            for figure in (policy.cvar, policy.mean)
            for slack in [2 * self.resolution + min(figure.error, 0.05 * (most - least))]
        )


@dataclass(frozen=True)
class Verdict:
    word: Word
    reason: str
    by_mean: bool = False  # the CVaR was tied, and the mean decided
    margin: float = -math.inf  # the least that the policy gains


def verdict(policy: Assessment, evidence: Evidence, level: float = 0.95) -> Verdict:
    """Compare with current practice, by the interval of the paired difference at `level`."""
    if obstacle := _obstacle(policy, evidence):
        return Verdict("cannot tell", obstacle)
    difference = policy.cvar - evidence.practice.cvar
    gain = difference.interval(level)
    if gain.low > _rounding(evidence):
        reason = "The whole interval of the difference in CVaR favours it."
        return Verdict("better", reason, margin=gain.low)
    if _tail_is_tied(policy, evidence):
        return _by_mean(policy, evidence, level)
    if gain.high < -_rounding(evidence):
        return Verdict("worse", "The whole interval of the difference in CVaR is against it.")
    return Verdict("cannot tell", _why_unclear(difference, policy, evidence, level))


def levels(names: list[str], primary: str) -> dict[str, float]:
    """Each policy's confidence level, so that the chance of any false winner is at most 5%.

    The primary policy is named before the evaluation, and takes half of that risk. The others share
    the other half, so adding candidates never makes a false winner more likely.
    """
    return {name: 0.95 if name == primary else 1 - 0.05 / (len(names) - 1) for name in names}


def recommend(verdicts: dict[str, Verdict], primary: str, fallback: str) -> str:
    """The primary policy if it is better, else the surest of those that are, else `fallback`."""
    winners = [name for name, each in verdicts.items() if each.word == "better"]

    def merit(name: str) -> tuple[bool, bool, float]:
        return not verdicts[name].by_mean, name == primary, verdicts[name].margin

    return max(winners, key=merit, default=fallback)


def _rounding(evidence: Evidence) -> float:
    """Differences below this are single-precision arithmetic."""
    return 1e-3 * evidence.resolution


def _obstacle(policy: Assessment, evidence: Evidence) -> str | None:
    in_tail = evidence.episodes * evidence.tau
    if in_tail < FEWEST_IN_TAIL:
        needed = math.ceil(FEWEST_IN_TAIL / evidence.tau)
        return (
            f"The tail holds only {in_tail:.3g} independent episodes. "
            f"It takes at least {needed:,} episodes in all, or a larger tau."
        )
    if evidence.deterministic:
        return (
            "Current practice is deterministic, so alternatives cannot be judged from these logs. "
            "Log some decisions with other actions."
        )
    if not evidence.valid(policy):
        return (
            "The estimate is invalid: it lies outside what the rewards and the horizon allow. "
            "More logs of the actions that this policy takes would help."
        )
    return None


def _tail_is_tied(policy: Assessment, evidence: Evidence) -> bool:
    """Whether a better mean cannot come with a worse tail."""
    chance, worst = evidence.worst_chance, evidence.practice.returns[0]
    if chance is None:
        return False
    if len(evidence.practice.returns) == 2 and np.allclose(
        evidence.practice.returns, evidence.bounds
    ):
        return True
    floor = max(evidence.bounds[0], policy.cvar.interval().low)
    return chance >= evidence.tau and floor >= worst - _rounding(evidence)


def _by_mean(policy: Assessment, evidence: Evidence, level: float) -> Verdict:
    gain = (policy.mean - evidence.practice.mean).interval(level)
    tie = (
        f"CVaR cannot separate policies here: {evidence.worst_chance:.1%} of logged episodes have "
        "the worst outcome. The mean breaks the tie"
    )
    if gain.low > _rounding(evidence):
        return Verdict(
            "better", f"{tie}, and its whole interval favours the policy.", True, gain.low
        )
    if gain.high < -_rounding(evidence):
        return Verdict("worse", f"{tie}, and its whole interval is against the policy.", True)
    advice = "More episodes, or a larger tau, could settle it."
    return Verdict("cannot tell", f"{tie}, but its interval holds zero. {advice}", True)


def _why_unclear(difference: Figure, policy: Assessment, evidence: Evidence, level: float) -> str:
    interval = difference.interval(level)
    noise = (interval.high - interval.low - difference.below - difference.above) / 2
    reason = "The interval of the difference in CVaR holds zero"
    if level > 0.95:
        reason += f" at the {level:.2%} level that so many candidates call for"
    if policy.unsupported > 0.1 * evidence.tau:
        return (
            f"{reason}. In {policy.unsupported:.0%} of episodes it takes an action that the logs "
            "hardly show in that state. Logging those actions would settle it."
        )
    if difference.value <= 0:
        return (
            f"{reason}, and the estimate shows no gain. Only logs of other actions could find one."
        )
    if difference.value <= difference.below:
        return (
            f"{reason}, and the gain is within the model's own error. "
            "More episodes, or state columns that explain more, would reduce that."
        )
    factor = (noise / (difference.value - difference.below)) ** 2
    amount = f"about {max(factor, 1.1):.2g} times as many" if factor < 99 else "far more"
    return f"{reason}. If the estimated gain is real, {amount} episodes would show it."

"""The evaluate stage: every policy's return, and a verdict against current practice."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lowtail.core.transitions import Transitions
from lowtail.evaluation import replay
from lowtail.evaluation.assess import Assessment, headline, misfit_of, observed, pooled
from lowtail.evaluation.figures import Figure
from lowtail.evaluation.fold import Judged
from lowtail.evaluation.verdict import Evidence, Verdict, levels, recommend, verdict
from lowtail.stages.candidates import Candidate, candidates
from lowtail.stages.context import Context
from lowtail.stages.figures import (
    describe_coverage,
    describe_distribution,
    describe_interval,
    describe_return,
)
from lowtail.stages.workers import in_parallel
from lowtail.store.files import write_json
from lowtail.store.records import DISTRIBUTIONS, LOGGED, PRIMARY, StageResult

AFTER = ("ingest", "fit", "plan")
OPTIONAL = ("baselines",)
CONFOUNDING = (
    "These figures assume no hidden confounding: whatever drove past decisions and also affects "
    "outcomes must be in the state columns. The logs cannot show whether that holds."
)
UNSPLIT = "The logs hold one episode or group, so none could be held out. Log more of them."


def params(context: Context) -> dict[str, Any]:
    """What a function will do cannot be known from outside, so it is always judged afresh."""
    names = [function.__name__ for function in context.settings.policy]
    return {"policy": names, "attempt": uuid.uuid4().hex} if names else {}


def work(context: Context, folder: Path) -> StageResult:
    if not context.held_out[0].any():
        unknown = dict.fromkeys(("estimate", "low", "high"))
        entry = dict.fromkeys(("cvar", "mean", "var", "cvar_difference"), unknown)
        policies = {PRIMARY: entry | {"verdict": "cannot tell", "reason": UNSPLIT}}
        return StageResult(summary={"recommended": LOGGED, "policies": policies}, notes=[UNSPLIT])
    result, distributions = judge(context)
    write_json(folder / DISTRIBUTIONS, distributions)
    return result


def judge(
    context: Context, later: Transitions | None = None
) -> tuple[StageResult, dict[str, list[float]]]:
    """Judge each member on its held-out fold, or every member on `later` logs."""
    named, data, tau = (
        candidates(context, columns=later is None),
        later or context.data,
        context.tau,
    )
    practice = Candidate(lambda _, fold: replay.of_logging_policy(fold.model), "logs")
    judged, deterministic = _by_fold(context, named | {LOGGED: practice}, later)
    bounds, seen = context.objective.bounds(data), observed(data, context.objective, tau)
    modelled = pooled(judged[LOGGED], tau)
    misfit = misfit_of(modelled, seen)
    evidence = Evidence(
        practice=seen or headline(judged[LOGGED], tau, modelled, misfit, bounds, False),
        tau=tau,
        episodes=len(np.unique(data.groups)),
        bounds=bounds,
        resolution=context.members[0].plans.budgeted.grid.step,
        deterministic=deterministic,
        observed=seen is not None,
    )
    table = _Table(context, evidence, judged)
    found = {
        name: headline(judged[name], tau, evidence.practice, misfit, bounds, each.refitted)
        for name, each in named.items()
    }
    confidence = levels(list(named), PRIMARY)
    verdicts = {name: verdict(found[name], evidence, confidence[name]) for name in named}
    policies = {LOGGED: table.practice()}
    for name, candidate in named.items():
        policies[name] = table.entry(name, candidate, found[name], verdicts[name])
    checks = _checks(evidence, modelled, data, context.schema.sign)
    recommended = recommend(verdicts, PRIMARY, LOGGED)
    result = StageResult(
        metrics={f"self_check_{k}_error": v["error"] for k, v in checks["self_check"].items()},
        summary={"recommended": recommended, "policies": policies, "evaluation": checks},
        notes=checks["notes"],
        policies={name: _flat(entry, name == recommended) for name, entry in policies.items()},
    )
    everything = {LOGGED: evidence.practice} | found
    return result, {k: describe_distribution(v, context.schema.sign) for k, v in everything.items()}


def _by_fold(
    context: Context, named: dict[str, Candidate], later: Transitions | None
) -> tuple[dict[str, list[Judged]], bool]:
    """Each policy's figures by fold, and whether most folds find current practice deterministic."""

    def one(index: int) -> tuple[dict[str, Judged], bool]:
        fold = context.fold(index, later)
        due = {name: each for name, each in named.items() if each.every_fold or not index}
        judged = {
            name: fold.judge(each.replay(index, fold), context.tau) for name, each in due.items()
        }
        return judged, fold.deterministic

    folds = in_parallel(one, range(len(context.members)), context.progress)
    judged = {name: [fold[name] for fold, _ in folds if name in fold] for name in named}
    return judged, 2 * sum(vote for _, vote in folds) > len(folds)


@dataclass(frozen=True)
class _Table:
    """The summary's entry for each policy."""

    context: Context
    evidence: Evidence
    judged: dict[str, list[Judged]]

    def practice(self) -> dict[str, Any]:
        source = "logs" if self.evidence.observed else "model"
        return self._figures(LOGGED, self.evidence.practice) | {"source": source}

    def entry(
        self, name: str, candidate: Candidate, found: Assessment, said: Verdict
    ) -> dict[str, Any]:
        sign, practice = self.context.schema.sign, self.evidence.practice
        checks = {
            estimator: {"cvar": describe_interval(cvar.interval(), sign)}
            | {"mean": describe_interval(mean.interval(), sign)}
            for estimator, (cvar, mean) in found.cross_checks.items()
        }
        return (
            self._figures(name, found)
            | candidate.details
            | {
                "source": candidate.source,
                "cvar_difference": self._difference(found.cvar, practice.cvar),
                "mean_difference": self._difference(found.mean, practice.mean),
                "verdict": said.word,
                "reason": said.reason,
                "decided_by": "mean" if said.by_mean else "cvar",
                "valid": self.evidence.valid(found),
                "unsupported": found.unsupported,
                "cross_checks": checks,
            }
        )

    def _difference(self, figure: Figure, today: Figure) -> dict[str, float]:
        least, most = self.evidence.bounds
        base = today.interval().within(least, most)
        paired = (figure - today).interval().within(least - base.high, most - base.low)
        estimate = np.clip(figure.value, least, most) - base.estimate
        return describe_interval(replace(paired, estimate=estimate), self.context.schema.sign)

    def _figures(self, name: str, found: Assessment) -> dict[str, Any]:
        evidence, span = self.evidence, self.context.span
        number = span.condition_number(self.judged[name][0].visits, logging=name == LOGGED)
        worst = None
        if evidence.worst_chance is not None:
            edge = evidence.practice.returns[:2].mean()
            worst = found.chances[found.returns <= edge].sum()
        return describe_return(found, evidence.tau, evidence.bounds, self.context.schema.sign) | {
            "effective_sample_size": found.effective_sample_size,
            "worst_outcome_chance": worst,
            "coverage": describe_coverage(number, span.rank),
        }


def _checks(
    evidence: Evidence, modelled: Assessment, data: Transitions, sign: float
) -> dict[str, Any]:
    """Whether the estimator gives back current practice's return, and what it assumes."""
    check, practice = {}, evidence.practice
    pairs = {"cvar": (modelled.cvar, practice.cvar), "mean": (modelled.mean, practice.mean)}
    for name, (estimate, seen) in pairs.items() if evidence.observed else ():
        gap = estimate - seen
        check[name] = {
            "observed": sign * seen.value,
            "estimated": sign * estimate.value,
            "error": sign * gap.value,
            "passed": abs(gap.value) <= 3 * max(gap.error, seen.error) + evidence.resolution / 2,
        }
    if not check:
        note = (
            "The logs hold too few whole episodes to show current practice's return, so the model "
            "estimates it too. Importance sampling, the doubly robust estimate and the self-check "
            "are left out."
        )
    elif all(each["passed"] for each in check.values()):
        note = "Self-check passed: the estimator gives back current practice's mean and CVaR."
    else:
        note = (
            "Self-check failed: the estimator misses current practice's mean or CVaR, and every "
            "interval is wider by that miss. The state may lack something; try --history."
        )
    return {
        "self_check": check,
        "propensities": "estimated" if data.propensities is None else "logged",
        "notes": [note, CONFOUNDING],
    }


def _flat(entry: dict[str, Any], recommended: bool) -> dict[str, Any]:
    """One policy's MLflow run: the same names for every policy."""
    flat = {"verdict": entry.get("verdict", "current practice"), "recommended": str(recommended)}
    zero = dict.fromkeys(("estimate", "low", "high"), 0.0)
    for name in ("cvar", "mean", "var", "cvar_difference", "mean_difference"):
        figure = entry.get(name, zero)
        flat |= {
            name: figure["estimate"],
            f"{name}_low": figure["low"],
            f"{name}_high": figure["high"],
        }
    return flat | {
        "effective_sample_size": entry["effective_sample_size"],
        "relative_condition_number": entry["coverage"]["relative_condition_number"],
    }

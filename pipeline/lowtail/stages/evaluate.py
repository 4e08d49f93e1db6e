"""The evaluate stage: every policy's return, and a verdict against current practice."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lowtail.core.totals import Totals
from lowtail.core.transitions import Transitions
from lowtail.evaluation import replay
from lowtail.evaluation.assess import Assessment, headline, misfit_of, observed, pooled
from lowtail.evaluation.figures import Figure
from lowtail.evaluation.fold import Fold, Judged
from lowtail.evaluation.shape import ShapeCheck
from lowtail.evaluation.verdict import Evidence, Verdict, levels, recommend, verdict
from lowtail.stages.candidates import Candidate, candidates
from lowtail.stages.context import Context, Share
from lowtail.stages.figures import (
    describe_coverage,
    describe_distribution,
    describe_interval,
    describe_return,
)
from lowtail.stages.workers import release_memory
from lowtail.store.dataset import group_count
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
    """What a function or a simulator will do cannot be known, so with one the stage always runs."""
    settings = context.settings
    names = [function.__name__ for function in settings.policy]
    own: dict[str, Any] = {"policy": names} if names else {}
    if settings.env:
        own |= {key: getattr(settings, key) for key in ("env", "env_options", "rollouts")}
    return own and own | {"attempt": uuid.uuid4().hex}


def work(context: Context, folder: Path) -> StageResult:
    if context.folds.max() < 0:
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
    tau, totals = context.tau, Totals.of([later], context.objective) if later else context.totals
    jury = _Jury(context, later, totals.group_count)
    named, played = jury.named, _played(context, jury.named)
    judged, deterministic = jury.by_fold()
    bounds, seen = totals.bounds, observed(totals, tau)
    modelled = pooled(judged[LOGGED], tau)
    misfit = misfit_of(modelled, seen)
    evidence = Evidence(
        practice=seen or headline(judged[LOGGED], tau, modelled, misfit, bounds, False),
        tau=tau,
        episodes=totals.group_count if later else group_count(context.run.path),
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
    shape = ShapeCheck(modelled, seen, evidence.resolution) if seen else None
    found = {name: shape.corrected(each, tau) if shape else each for name, each in found.items()}
    confidence = levels(list(named), PRIMARY)
    verdicts = {name: verdict(found[name], evidence, confidence[name]) for name in named}
    policies = {LOGGED: table.practice()}
    for name, candidate in named.items():
        policies[name] = table.entry(name, candidate, found[name], verdicts[name])
        policies[name] |= {"rollouts": played[name]} if name in played else {}
    checks = _checks(evidence, modelled, shape, later or context.logs.first, context.schema.sign)
    recommended = recommend(verdicts, PRIMARY, LOGGED)
    result = StageResult(
        metrics={f"self_check_{k}_error": v["error"] for k, v in checks["self_check"].items()},
        summary={"recommended": recommended, "policies": policies, "evaluation": checks},
        notes=checks["notes"],
        policies={name: _flat(entry, name == recommended) for name, entry in policies.items()},
    )
    everything = {LOGGED: evidence.practice} | found
    return result, {
        k: describe_distribution(v, bounds, context.schema.sign) for k, v in everything.items()
    }


def _played(context: Context, named: dict[str, Candidate]) -> dict[str, dict[str, Any]]:
    if not context.settings.env:
        return {}
    from lowtail.stages.rollouts import rollouts  # imports Gymnasium

    return rollouts(context, {name: each.decide for name, each in named.items() if each.decide})


@dataclass
class _Jury:
    """Judges every policy, and current practice, on one share of held-out rows at a time."""

    context: Context
    later: Transitions | None
    groups: int

    @cached_property
    def named(self) -> dict[str, Candidate]:
        return candidates(self.context, columns=self.later is None)

    def __getstate__(self) -> dict[str, Any]:
        """Another machine loads the policies for itself."""
        return {key: value for key, value in vars(self).items() if key != "named"}

    def by_fold(self) -> tuple[dict[str, list[Judged]], bool]:
        """Each policy's figures by fold, and whether most folds find practice deterministic."""
        models, last = self.context.models, self.context.logs.count - 1
        shares = [each for each in self.context.shares if not (self.later and each.parts.start)]
        found, votes = {name: dict[int, Judged]() for name in (*self.named, LOGGED)}, 0
        for share, (judged, vote) in zip(shares, self.context.each(self._one, shares), strict=True):
            votes += vote
            for name, more in judged.items():
                so_far = found[name].get(share.member)
                found[name][share.member] = more if so_far is None else so_far + more
            if self.later or last in share.parts:
                models[share.member].rest()
        return {k: list(folds.values()) for k, folds in found.items()}, 2 * votes > len(models)

    def _one(self, share: Share) -> tuple[dict[str, Judged], bool]:
        context, member, judged = self.context, share.member, {}
        data, grid = self.later or context.held_out(share), context.grid(member)
        fold = Fold(context.models[member], data, context.objective, grid, self.groups)
        practice = Candidate(lambda _, fold: replay.of_logging_policy(fold.model), "logs")
        for name, each in (self.named | {LOGGED: practice}).items():
            if len(data) and (each.every_fold or not member):
                release_memory()
                asked = each.replay(share, fold)
                asked = replace(asked, at_rows=None) if share.parts.start else asked
                judged[name] = fold.judge(asked, context.tau)
        return judged, not share.parts.start and fold.deterministic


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
    evidence: Evidence,
    modelled: Assessment,
    shape: ShapeCheck | None,
    data: Transitions,
    sign: float,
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
    if shape:
        check["shape"] = dict(zip(("observed", "estimated"), shape.spreads, strict=True))
        check["shape"] |= {"error": shape.gap, "passed": shape.passed}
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
            "Self-check failed: the estimator misses current practice's mean, CVaR or spread, and "
            "the intervals allow for that. The state may lack something; try --history."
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
    for name in ("cvar", "mean") if "rollouts" in entry else ():
        flat[f"rollout_{name}"] = entry["rollouts"][name]["estimate"]
    return flat | {
        "effective_sample_size": entry["effective_sample_size"],
        "relative_condition_number": entry["coverage"]["relative_condition_number"],
    }

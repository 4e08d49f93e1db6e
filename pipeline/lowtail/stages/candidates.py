"""The policies that a run can judge, each behind the one interface that evaluation takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowtail.adapters.functions import own_policy
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.evaluation import replay
from lowtail.evaluation.fold import Fold
from lowtail.evaluation.replay import Decide, Replay
from lowtail.planning.policy import Ensemble, Member
from lowtail.stages.baselines import ABLATIONS, FOLDER, PEERS
from lowtail.stages.context import Context, Share
from lowtail.stages.plan import aim_of, in_user_sign
from lowtail.store.dataset import read_compared_part
from lowtail.store.members import UNPENALISED, read_plans
from lowtail.store.records import LOGGED, PRIMARY


@dataclass(frozen=True)
class Candidate:
    """A policy, as each member's fold replays it."""

    replay: Callable[[Share, Fold], Replay]
    source: str
    decide: Decide | None = None  # what ships, where it can act in any state
    every_fold: bool = True  # otherwise it learned from all folds but the first
    refitted: bool = False  # what ships is the average of the policies that are judged
    details: dict[str, Any] = field(default_factory=dict)


def candidates(context: Context, *, columns: bool = True) -> dict[str, Candidate]:
    """Ours first, then the baselines, then the user's own. `columns` adds those in the logs."""
    found = {PRIMARY: _ours(context, PRIMARY)}
    trained = context.run.records.get("baselines")
    for name in trained.params["baselines"] if trained else ():
        found[name] = (_peer if name in PEERS else _ours)(context, name)
    own = [
        (function.__name__, _function(context, function)) for function in context.settings.policy
    ]
    if columns:
        own += [(k, _column(context, k)) for k in read_compared_part(context.run.path, 0)]
    for name, candidate in own:
        if name in (*found, LOGGED, *PEERS, *ABLATIONS):
            raise InputError(f"Two policies are named {name}. Rename your function or column.")
        found[name] = candidate
    return found


def our_policy(context: Context, name: str) -> tuple[list[Member], dict[str, Any]]:
    """The members of the primary policy or of an ablation, and the settings that aim them."""
    settings = dict(context.run.records["plan"].params)
    if name == "unpenalised":
        plans = read_plans(context.run.path / UNPENALISED)
        return list(map(Member, context.models, plans)), settings
    return context.members, settings | ({"tau": 1} if name == "risk-neutral" else {})


def _ours(context: Context, name: str) -> Candidate:
    sign, (members, settings) = context.schema.sign, our_policy(context, name)

    def for_fold(share: Share, fold: Fold) -> Replay:
        aim = aim_of([members[share.member].plans], settings, sign)
        return replay.of_member(members[share.member], aim.threshold, fold.data)

    aim = aim_of([member.plans for member in members], settings, sign)
    decide = replay.deciding(Ensemble(members, aim.threshold))
    return Candidate(for_fold, "lowtail", decide, refitted=True, details=in_user_sign(aim, sign))


def _peer(context: Context, name: str) -> Candidate:
    from lowtail.adapters.d3rlpy_baselines import load_baseline

    baseline = load_baseline(context.run.path / FOLDER / name)

    def decide(states: Array, allowed: Array, step: int, earned: Array) -> Array:
        return baseline.act(states, np.full(len(states), step), allowed)

    def for_fold(share: Share, fold: Fold) -> Replay:
        return replay.of_function(decide, fold.model, fold.data, budgeted=False)

    return Candidate(for_fold, "d3rlpy", decide, every_fold=False)


def _function(context: Context, function: Callable[..., Any]) -> Candidate:
    decide = own_policy(function.__name__, function, context.schema)
    return Candidate(
        lambda _, fold: replay.of_function(decide, fold.model, fold.data), "function", decide
    )


def _column(context: Context, name: str) -> Candidate:
    def actions(part: int) -> Array:
        return read_compared_part(context.run.path, part)[name]

    def for_fold(share: Share, fold: Fold) -> Replay:
        unseen = [
            actions(part)[context.folds[context.logs[part].groups] == share.member]
            for part in share.parts
        ]
        rows = fold.model.locate(context.logs.first)
        return replay.of_column(actions(0), fold.model, rows, np.concatenate(unseen))

    return Candidate(for_fold, "column")

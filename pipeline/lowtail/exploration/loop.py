"""The rounds: fit, plan, try the policy, and collect with the bonus."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.adapters.environments import Moment, Simulator, present_states
from lowtail.config.explore import OnlineSettings
from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.evaluation.assess import FEWEST_IN_TAIL
from lowtail.evaluation.figures import Interval, played_intervals
from lowtail.exploration import tables
from lowtail.exploration.collect import Collector, log_of_run
from lowtail.exploration.learner import learn, network_of
from lowtail.exploration.tables import COVERING, PROPENSITY
from lowtail.model.fit import Recipe
from lowtail.planning.policy import Ensemble, Member
from lowtail.store.rounds import Learned, Round, read_kept, read_log, read_policy, write_round

FIRST_EPISODES = 100
USUAL_ROUNDS = 60
TRIAL_SHARE = 0.2
LONGEST = 2000
"""With no horizon and no time limit, an episode must end within this many steps."""
SCALE_ROWS = 20_000
CLEARLY = 1.5
"""An earlier policy stays the best if it leads by this many half-widths of the difference."""


class Exploration:
    """Adds rounds to a folder. Each round's random numbers depend on its number alone."""

    def __init__(
        self, folder: Path, simulator: Simulator, settings: OnlineSettings, rounds: list[Round]
    ) -> None:
        self.rounds, self._folder, self._settings = rounds, folder, settings
        self._horizon = settings.horizon or simulator.time_limit
        if self._horizon == "inf" and settings.gamma == 1:
            raise InputError("An infinite horizon needs a discount. Give --gamma below 1.")
        if len(simulator.labels) < 2:
            raise InputError(f"{simulator.name} has one action, so there is nothing to learn.")
        steps = self._objective(LONGEST).steps
        self._collector = Collector(simulator, steps, settings.gamma)
        self._kept: list[pl.DataFrame] = []
        self._policy: Member | None = None
        self._first = self._latest = pl.DataFrame()  # whole episodes of two rounds

    @property
    def finished(self) -> bool:
        if len(self.rounds) < 2:
            return False
        last, target = self.rounds[-1], self._settings.target
        assert last.learned is not None
        reached = target is not None and last.learned.cvar.low >= target
        return reached or last.episodes >= self._settings.episodes

    def go_on(self, params: dict[str, Any], start: Path | None) -> Iterator[Round]:
        """Play the rounds that are left. Gives the last finished round before each."""
        if not self.rounds:
            self._begin(params, start)
        elif not self.finished:
            self._resume()
        while not self.finished:
            yield self.rounds[-1]
            self._advance()

    def _begin(self, params: dict[str, Any], start: Path | None) -> None:
        """Round 0: uniform episodes, or the dataset of the run `start`."""
        clock, simulator = time.perf_counter(), self._collector.simulator
        count = 0 if start else min(FIRST_EPISODES, math.ceil(self._settings.episodes / 4))
        log = log_of_run(start, simulator) if start else self._collector.uniform(count, self._rng())
        if self._horizon is None and log["step"].max() == LONGEST - 1:
            raise InputError(
                f"An episode of {simulator.name} ran for {LONGEST:,} steps. Give --horizon."
            )
        seconds = time.perf_counter() - clock
        self._commit(Round(number=0, params=params, episodes=count, seconds=seconds), log, None)

    def _resume(self) -> None:
        """Take in what the finished rounds collected."""
        self._kept = [read_kept(self._folder, done) for done in self.rounds]
        self._first = _sample(read_log(self._folder, self.rounds[0]))
        self._latest = read_log(self._folder, self.rounds[-1])
        if self.rounds[-1].learned is not None:
            self._policy = read_policy(self._folder, self.rounds[-1])

    def _advance(self) -> None:
        clock, rng, last = time.perf_counter(), self._rng(), self.rounds[-1]
        settings, objective = self._settings, self._objective(last.longest)
        kept = pl.concat(self._kept, how="vertical_relaxed")
        schema = tables.schema_of(kept, self._collector.simulator.labels)
        whole = pl.concat([self._first, _sample(self._latest)], how="vertical_relaxed")
        warm = network_of(self._policy) if self._policy else None
        recipe = Recipe(objective, schema.ordered_actions, device=settings.device, warm=warm)
        rows = tables.transitions(kept, schema), kept[COVERING].to_numpy()
        lesson = learn(*rows, tables.transitions(whole, schema), objective, recipe, settings, rng)

        trials, exploring = self._sizes(max(1, settings.episodes - last.episodes))
        log = self._collector.following(_actor(lesson.pessimist, schema, objective), trials, rng)
        cvar, mean = _trial(log, objective, settings.tau)
        if exploring:
            reach = min(objective.steps, self._latest["step"].to_numpy().max() + 2)
            optimist = _actor(lesson.optimist, schema, objective)
            more = self._collector.exploring(optimist, exploring, reach, rng)
            more = more.with_columns(pl.col("episode") + trials)
            log = pl.concat([log, more], how="vertical_relaxed")
        policy = lesson.pessimist.members[0]
        learned = Learned(
            columns=schema,
            objective=objective,
            trial_episodes=trials,
            cvar=cvar,
            mean=mean,
            bonus=lesson.bonus,
            relative_condition_number=lesson.condition_number,
            clusters=len(policy.model.anchors),
        )
        done = Round(
            number=last.number + 1,
            params=last.params,
            episodes=last.episodes + trials + exploring,
            seconds=last.seconds + time.perf_counter() - clock,
            longest=last.longest,
            learned=learned,
            best=1 + best_of([*(r.learned.cvar for r in self.rounds if r.learned), cvar]),
        )
        numbered = pl.col("episode") + self._latest["episode"][-1] + 1
        self._commit(done, log.with_columns(numbered), policy)

    def _sizes(self, left: int) -> tuple[int, int]:
        """Episodes for the trial, and to explore. The last round is a trial alone."""
        settings, actions = self._settings, len(self._collector.simulator.labels)
        least = min(actions * self.rounds[-1].longest, settings.episodes // 10)
        batch = settings.batch or max(1, least, settings.episodes // USUAL_ROUNDS)
        fewest = math.ceil(FEWEST_IN_TAIL / (1 if settings.target is None else settings.tau))
        trials = max(fewest, round(TRIAL_SHARE * batch))
        return (trials, min(batch, left - 2 * trials)) if left > 2 * trials else (left, 0)

    def _commit(self, done: Round, log: pl.DataFrame, policy: Member | None) -> None:
        """Ingest takes propensities for every row or for none, so the first logs decide."""
        kept, longest = tables.kept(log, whole=not self.rounds), log["step"].to_numpy().max() + 1
        if not self.rounds:
            self._first = _sample(log.drop(PROPENSITY) if log[PROPENSITY].has_nulls() else log)
        log = log.select(self._first.columns)
        done = done.model_copy(update={"longest": max(done.longest, int(longest))})
        self.rounds.append(write_round(self._folder, done, log, kept, policy))
        self._kept.append(kept)
        self._policy, self._latest = policy, log

    def _objective(self, longest: int) -> Objective:
        horizon = None if self._horizon == "inf" else int(self._horizon or longest)
        return Objective(self._settings.gamma, horizon)

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([self._settings.seed, len(self.rounds)])


def best_of(trials: Sequence[Interval]) -> int:
    """The latest, which knows most, unless an earlier one did clearly better."""
    last = trials[-1]
    leads = [
        each.estimate
        - last.estimate
        - CLEARLY * math.hypot(each.estimate - each.low, last.high - last.estimate)
        for each in trials[:-1]
    ]
    return int(np.argmax(leads)) if max(leads, default=0) > 0 else len(trials) - 1


def _sample(log: pl.DataFrame) -> pl.DataFrame:
    return log.filter(pl.col("episode") <= log["episode"][min(len(log), SCALE_ROWS) - 1])


def _actor(policy: Ensemble, schema: Schema, objective: Objective) -> Callable[[Moment], Array]:
    def act(now: Moment) -> Array:
        count = len(now.episodes)
        steps = np.full(count, min(now.step, objective.steps - 1))
        allowed = np.ones((count, len(schema.combinations)), bool)
        return policy.act(present_states(schema, now.seen), steps, now.earned, allowed)

    return act


def _trial(log: pl.DataFrame, objective: Objective, tau: float) -> list[Interval]:
    paid = log["reward"].to_numpy() * objective.gamma ** log["step"].to_numpy()
    return played_intervals(np.bincount(log["episode"].to_numpy(), paid), tau)

"""Tasks that are hard because of how decisions play out."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics, Outcome, mean_chaser, walk
from lowtail.sim.task import Columns, Task


def fishery(seed: int = 0) -> Task:
    """Dynamics that drift with the step: storms move from the north bank to the south.

    No state column tells the season.
    """
    weeks = 16

    def rule(stock: int, ground: int, week: int) -> Iterator[Outcome]:
        season = week / (weeks - 1)
        exposure = (0.0, max(0.65 - season, 0), max(season - 0.35, 0))[ground]
        storm = 0.12 * exposure
        catch = 2 + (ground > 0) * (1 + 0.5 * stock + 9 * exposure)
        for p, following in walk(stock, 4, 0.25 if ground else 0.1, 0.35 - 0.2 * season):
            yield p * storm, following, -45
            yield p * (1 - storm) / 2, following, catch - 1
            yield p * (1 - storm) / 2, following, catch + 1

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        return {"sonar": s + rng.normal(0, 0.15, len(s)), "fuel_price": rng.gamma(9, 0.2, len(s))}

    dynamics = Dynamics.from_rule(rule, range(5), 3, weeks, [1] * 5, drifts=True)
    labels = np.array(["inshore", "north bank", "south bank"])
    return Task(dynamics, observe, labels, mean_chaser(dynamics, seed, 0.35), 0.15, 3125)


def reservoir(seed: int = 0) -> Task:
    """A long horizon: 80 days of releases. A full lake gives more power, until it floods."""
    states = list(product(range(16), range(2)))
    levels, rains = np.array(states).T
    inflows = (((0.4, 0), (0.5, 1), (0.1, 2)), ((0.45, 1), (0.38, 2), (0.15, 3), (0.02, 8)))

    def rule(state: tuple[int, int], release: int, _: int) -> Iterator[Outcome]:
        level, wet = state
        released = min(release, level)
        power = (0, 1, 1.8, 2.2)[released] * (1 + level**2 / 20)
        for (p, inflow), (q, weather) in product(inflows[wet], walk(wet, 1, 0.3, 0.15)):
            following = level - released + inflow
            flood = following > 15
            yield p * q, (3 if flood else following, weather), -80 if flood else power

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        return {
            "level_m": 210 + 0.5 * (levels[s] + rng.uniform(-0.5, 0.5, len(s))),
            "raining": rains[s].astype(bool),
        }

    dynamics = Dynamics.from_rule(rule, states, 4, 80, ((levels > 4) & (levels < 10)).tolist())
    return Task(dynamics, observe, np.arange(4), mean_chaser(dynamics, seed, 0.4), 0.1, 625)


def hedging(seed: int = 0) -> Task:
    """Many ordered actions and a smooth reward: what percentage of an exposure to hedge.

    Hedging costs more and more at the margin, and is worth most when the market is rough.
    """
    states = list(product(range(5), range(4)))
    volatilities, premiums = np.array(states).T
    percents = np.arange(0, 101, 4)
    shocks = ((0.04, -3.0), (0.2, -1.0), (0.44, 0.0), (0.32, 1.0))

    def rule(state: tuple[int, int], action: int, _: int) -> Iterator[Outcome]:
        volatility, premium = state
        hedged = percents[action] / 100
        for (p, shock), (q, next_premium) in product(shocks, walk(premium, 3, 0.2, 0.2)):
            profit = 8 + (1 - hedged) * (2 + 3 * volatility) * shock - (2 + 2 * premium) * hedged**2
            moves = walk(volatility, 4, 0.3 * (shock >= 0), 0.1 - 0.25 * min(shock, 0))
            for u, next_volatility in moves:
                yield p * q * u, (next_volatility, next_premium), profit

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        jitter = rng.uniform(-0.5, 0.5, (2, len(s)))
        return {
            "volatility": 0.1 + 0.08 * (volatilities[s] + jitter[0]),
            "premium": 2 + 2 * (premiums[s] + jitter[1]),
        }

    dynamics = Dynamics.from_rule(rule, states, len(percents), 5, [1] * 20, unit=0.25)
    return Task(dynamics, observe, percents, mean_chaser(dynamics, seed, 0.4), 0.1, 10_000)


def quota(seed: int = 0) -> Task:
    """A budget-carrying optimum: the state does not show how the year has gone so far.

    A salesperson who is behind should chase big deals, and one who is ahead should not.
    """

    def rule(market: int, deal: int, _: int) -> Iterator[Outcome]:
        win = 0.6 + 0.05 * market
        payoffs = ([(1.0, 2)], [(win, 7), (1 - win, -3)], [(win, 20), (1 - win, -18)])[deal]
        for (p, payoff), (q, following) in product(payoffs, walk(market, 2, 0.3, 0.3)):
            yield p * q, following, payoff

    def observe(s: Array, _: np.random.Generator) -> Columns:
        return {"market": np.array(["slow", "steady", "brisk"])[s]}

    dynamics = Dynamics.from_rule(rule, range(3), 3, 10, [1] * 3)
    labels = np.array(["renewal", "upsell", "big deal"])
    return Task(dynamics, observe, labels, mean_chaser(dynamics, seed, 0.4), 0.4, 5000)

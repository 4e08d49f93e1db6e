"""Tasks that are hard because of what the logs show of the state."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics, Outcome, mean_chaser, walk
from lowtail.sim.task import Columns, Task


def press(seed: int = 0) -> Task:
    """Features on wild scales: run or service a press that wears, and can break when driven."""
    states = list(product(range(6), range(3)))
    wears, prices = np.array(states).T

    def rule(state: tuple[int, int], action: int, _: int) -> Iterator[Outcome]:
        wear, price = state
        risks = (0.0, 0.002 * max(wear - 2, 0) ** 2, 0.003 * wear**2, 0.012 + 0.01 * wear)
        failure = risks[action]
        yield failure, None, -40
        worn = walk(wear, 5, 0, (0.15, 0.35, 0.6)[action - 1]) if action else [(1.0, 0)]
        for (p, next_wear), (q, next_price) in product(worn, walk(price, 2, 0.25, 0.25)):
            output = (2 + price) * (0, 1, 2, 3)[action] - (0 if action else 2)
            yield (1 - failure) * p * q, (next_wear, next_price), output

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        noise = rng.normal(size=(4, len(s)))
        clearance = 2e-6 + 1e-7 * (wears[s] + 0.15 * noise[0])
        return {
            "clearance_m": clearance,
            "cycles": 1.7e9 + 40 * (wears[s] + 0.3 * noise[1]),
            "order_book": 1e8 * (3 + prices[s] + 0.1 * noise[2]),
            "vibration": np.where(rng.random(len(s)) < 0.002, 1e6, wears[s] + noise[3]),
            "firmware": np.full(len(s), 4.0),
        }

    dynamics = Dynamics.from_rule(rule, states, 4, 14, (wears < 3).tolist())
    labels = np.array(["service", "slow", "fast", "flat out"])
    return Task(dynamics, observe, labels, mean_chaser(dynamics, seed, 0.3), 0.1, 4000)


def campaign(seed: int = 0) -> Task:
    """Two skewed features that matter among 24 that do not, half of them autocorrelated.

    An advertiser chooses how hard to push. A tired audience answers a hard push with a backlash.
    """
    states = list(product(range(4), range(4)))
    reaches, fatigues = np.array(states).T

    def rule(state: tuple[int, int], push: int, _: int) -> Iterator[Outcome]:
        reach, fatigue = state
        backlash = 0.014 * max(push + fatigue - 2, 0) * push
        sales = [(backlash, -22), ((1 - backlash) / 2, 0), ((1 - backlash) / 2, 2)]
        grown = walk(reach, 3, 0.2, 0.1 + 0.1 * push)
        tired = walk(fatigue, 3, (0.6, 0.25, 0.15, 0.1)[push], (0.0, 0.15, 0.25, 0.3)[push])
        for (p, luck), (q, next_reach), (u, next_fatigue) in product(sales, grown, tired):
            yield p * q * u, (next_reach, next_fatigue), luck + push * (1 + 0.7 * reach)

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        clutter = {f"count_{i}": rng.pareto(1.5, len(s)) for i in range(12)}
        return {
            "followers": np.exp(5 + 2 * (reaches[s] + rng.normal(0, 0.15, len(s)))),
            "complaint_rate": np.exp(-12 + 2.5 * (fatigues[s] + rng.normal(0, 0.15, len(s)))),
            **clutter,
        }

    dynamics = Dynamics.from_rule(rule, states, 4, 8, [1] * 16)
    policy = mean_chaser(dynamics, seed, 0.35)
    return Task(dynamics, observe, np.arange(4), policy, 0.2, 6250, wandering=12)


def reactor(seed: int = 0) -> Task:
    """Rare disasters behind noisy observations: 12 regimes, each a pattern on 30 sensors.

    In most regimes the two most productive recipes carry a 2% chance of a runaway reaction.
    """
    rng = np.random.default_rng([seed, 2])
    kernel = rng.dirichlet(np.full(12, 0.25), (12, 4))
    yields = rng.permuted(np.tile([3, 4, 6, 8], (12, 1)), axis=1)
    hazards = 0.02 * (yields > 4) * (rng.random((12, 4)) < 0.75)
    patterns = rng.normal(size=(12, 30))

    def rule(regime: int, recipe: int, _: int) -> Iterator[Outcome]:
        yield hazards[regime, recipe], None, -60
        for (following, p), luck in product(enumerate(kernel[regime, recipe]), (-1, 1)):
            yield (1 - hazards[regime, recipe]) * p / 2, following, yields[regime, recipe] + luck

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        readings = patterns[s] + rng.normal(0, 0.8, (len(s), 30))
        return {f"sensor_{i}": column for i, column in enumerate(readings.T)}

    dynamics = Dynamics.from_rule(rule, range(12), 4, 6, [1] * 12)
    return Task(dynamics, observe, np.arange(4), mean_chaser(dynamics, seed, 0.4), 0.05, 8600)


def clinic(seed: int = 0) -> Task:
    """Thin, untidy records: text, empty cells, ragged stays, no next states, little exploration.

    A high dose shortens a stay, but can harm a patient whose kidneys are weak. The doctors dose by
    severity alone, and never give a high dose to the mildest cases.
    """
    states = list(product(range(5), range(2), range(3)))
    severities, kidneys, ages = np.array(states).T

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        noise, measured = rng.normal(size=(3, len(s))), rng.random((3, len(s)))
        lactate = (1 + 0.8 * severities[s] + 0.3 * noise[0]).round(1)
        creatinine = (80 + 70 * kidneys[s] + 12 * noise[1]).round()
        ward = np.array(["north", "south", "east", "annex"])[rng.integers(4, size=len(s))]
        return {
            "age_band": np.array(["under 50", "50 to 74", "75 and over"])[ages[s]],
            "kidneys": np.where(measured[0] < 0.9, np.array(["normal", "weak"])[kidneys[s]], ""),
            "ward": ward,
            "warning_score": (2 + 2 * severities[s] + 0.5 * noise[2]).round(),
            "lactate": np.where(measured[1] < 0.3 + 0.15 * severities[s], lactate, np.nan),
            "creatinine": np.where(measured[2] < 0.7, creatinine, np.nan),
        }

    dynamics = Dynamics.from_rule(_treatment, states, 3, 20, (severities > 1).tolist())
    protocol = np.array([[6, 4, 0], [1, 6, 3], [1, 2, 9], [1, 2, 12], [1, 2, 16]])[severities]
    habits = protocol * np.random.default_rng(seed).lognormal(0, 0.3, protocol.shape)
    policy = np.broadcast_to(habits / habits.sum(-1, keepdims=True), (20, *habits.shape))
    labels = np.array(["none", "low", "high"])
    return Task(dynamics, observe, labels, policy, 0.25, 3000, logs_next_state=False)


def _treatment(state: tuple[int, int, int], dose: int, _: int) -> Iterator[Outcome]:
    severity, weak, age = state
    harm = (0.0, 0.002, 0.004 + weak * (0.035 + 0.005 * age))[dose]
    yield harm, None, -60
    better, worse = (0.25, 0.5, 0.75)[dose] - 0.03 * age, (0.25, 0.08, 0.04)[dose]
    for p, following in ((better, severity - 1), (worse, min(severity + 1, 4))):
        discharged = following < 0
        yield (1 - harm) * p, None if discharged else (following, weak, age), 30 * discharged - 1
    yield (1 - harm) * (1 - better - worse), state, -1

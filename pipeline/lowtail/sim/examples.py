"""The demo, a task with nothing to find, and a task with a published answer."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import numpy as np

from lowtail.core.transitions import Array
from lowtail.sim.dynamics import Dynamics, Outcome, mean_chaser, walk
from lowtail.sim.task import Columns, Task

SEGMENTS = ("cafe", "grocer", "hotel")
PAYMENT_RECORDS = ("on time", "slipping", "overdue")
TERMS = ("prepay", "net 30", "net 90")
MONTHLY_ORDERS = (2000, 3000, 4000)  # by segment
SALES_BY_TERMS = (0.4, 1.0, 1.6)  # as a multiple of the usual orders
UNPAID_BY_TERMS = (0.0, 1.0, 2.0)  # the loss at a default, likewise
DEFAULT_CHANCES = ((0.0, 0.001, 0.004), (0.0, 0.006, 0.03), (0.0, 0.05, 0.07))  # [record][terms]


def demo(seed: int = 0) -> Task:
    """A wholesaler sets each customer's payment terms, month by month for a year.

    Long terms sell more and earn the best mean, but now and then a late payer defaults on two
    months of orders. The reward is the month's margin, less any debt written off.
    """
    states = list(product(range(3), range(3)))
    segments, records = np.array(states).T

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        orders = np.array(MONTHLY_ORDERS)[segments[s]] * rng.lognormal(0, 0.15, len(s))
        return {
            "segment": np.array(SEGMENTS)[segments[s]],
            "payment_record": np.array(PAYMENT_RECORDS)[records[s]],
            "days_late": rng.poisson(np.array([1, 12, 40])[records[s]]),
            "usual_orders": orders.round(-1),
        }

    start = [(6, 3, 1)[record] for record in records]
    dynamics = Dynamics.from_rule(_trade_credit, states, 3, 12, start, unit=20)
    policy = mean_chaser(dynamics, seed, explore=0.3)
    return Task(dynamics, observe, np.array(TERMS), policy, 0.1, 2400, logs_next_state=False)


def _trade_credit(state: tuple[int, int], terms: int, _: int) -> Iterator[Outcome]:
    segment, record = state
    orders, default = MONTHLY_ORDERS[segment], DEFAULT_CHANCES[record][terms]
    yield default, None, -orders * UNPAID_BY_TERMS[terms]
    moves = walk(record, 2, down=(0.3, 0.25, 0.2)[terms], up=(0.08, 0.1, 0.14)[terms])
    for (p, following), demand in product(moves, (0.8, 1.0, 1.2)):
        margin = 0.2 * orders * SALES_BY_TERMS[terms] * demand
        yield (1 - default) * p / 3, (segment, following), margin


def placebo(seed: int = 0) -> Task:
    """Actions have no effect at all, so no policy is better than the logging policy.

    The logging policy's choices do follow the state, which makes them look as if they mattered.
    """

    def rule(level: int, _action: int, _step: int) -> Iterator[Outcome]:
        yield 0.005 * (5 - level), None, -15
        for (p, following), luck in product(walk(level, 4, 0.25, 0.25), (-2, 0, 2)):
            yield (1 - 0.005 * (5 - level)) * p / 3, following, level + luck

    def observe(s: Array, rng: np.random.Generator) -> Columns:
        return {"level": s + rng.normal(0, 0.2, len(s)), "weather": rng.normal(size=len(s))}

    dynamics = Dynamics.from_rule(rule, range(5), 3, 8, [1] * 5)
    habits = 0.1 + 0.7 * np.random.default_rng(seed).dirichlet(np.ones(3), 5)
    policy = np.broadcast_to(habits, (8, 5, 3))
    return Task(dynamics, observe, np.array(["a", "b", "c"]), policy, 0.1, 2000)


def gamblers_ruin(seed: int = 0) -> Task:
    """The discounted gambler's ruin of Hau, Petrik and Ghavamzadeh (AISTATS 2023).

    From a capital of 7, stake any part and win it with probability 0.7. Each step taken from 10
    pays 1. The logs follow the policy with the best mean, but 30% of the stakes are uniform.
    Nothing depends on the seed.
    """

    def rule(capital: int, stake: int, _: int) -> list[Outcome]:
        if capital == 10:
            return [(1.0, 10, 1)]
        stake = min(stake, capital)
        return [(0.7, min(capital + stake, 10), 0), (0.3, capital - stake or None, 0)]

    capitals = np.arange(1, 11)
    dynamics = Dynamics.from_rule(
        rule, capitals.tolist(), 11, 200, (capitals == 7).tolist(), gamma=0.95
    )
    affordable = np.arange(11) <= capitals[:, None]
    best = np.eye(11)[dynamics.mean_values()[0].argmax(-1)]
    policy = 0.7 * best + 0.3 * affordable / affordable.sum(-1, keepdims=True)
    return Task(
        dynamics,
        lambda s, _: {"capital": capitals[s]},
        np.arange(11),
        np.broadcast_to(policy, (200, 10, 11)),
        tau=0.1,
        episodes=570,
    )

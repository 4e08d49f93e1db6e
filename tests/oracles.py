"""Answers worked out the slow way. Nothing here uses lowtail.

An MDP is `outcomes[state][action] = [(chance, reward, next state or None), ...]`.
"""

import itertools
import math
from collections import Counter

import numpy as np


def tail_mean(distribution, tau):
    """Fill the worst share `tau` from a {return: chance} table, and average it."""
    left, total = tau, 0.0
    for value in sorted(distribution):
        taken = min(left, distribution[value])
        total, left = total + taken * value, left - taken
    return total / tau


def mixed(parts):
    """From (chance, reward, factor, distribution) parts, the law of reward + factor × return."""
    total = Counter()
    for chance, reward, factor, distribution in parts:
        for value, share in distribution.items():
            total[round(reward + factor * value, 9)] += chance * share
    return total


def every_distribution(outcomes, state, steps, gamma):
    """The law of the return under each deterministic policy that may use the whole history."""
    if state is None or not steps:
        return [{0.0: 1.0}]
    found = []
    for listed in outcomes[state]:
        options = [every_distribution(outcomes, after, steps - 1, gamma) for _, _, after in listed]
        for picks in itertools.product(*options):
            found.append(
                mixed((p, r, gamma, d) for (p, r, _), d in zip(listed, picks, strict=True))
            )
    return found


def best_cvar(outcomes, steps, gamma, tau):
    return max(tail_mean(each, tau) for each in every_distribution(outcomes, 0, steps, gamma))


def distribution_under(outcomes, policy, steps, gamma=1.0, start=((0, 1.0),)):
    """The exact law of the return of `policy(state, step, earned) -> action or chances`."""
    running, ended = Counter({(state, 0.0): chance for state, chance in start}), Counter()
    for step in range(steps):
        following = Counter()
        for (state, earned), mass in running.items():
            choice = policy(state, step, earned)
            for action, share in enumerate(choice) if np.ndim(choice) else [(choice, 1.0)]:
                for chance, reward, after in outcomes[state][action]:
                    total = round(earned + gamma**step * reward, 9)
                    if after is None or step == steps - 1:
                        ended[total] += mass * share * chance
                    else:
                        following[after, total] += mass * share * chance
        running = following
    return ended


def random_mdp(rng, states=3, actions=2, branches=2):
    def listed():
        afters = [
            None if after == states else after for after in rng.integers(0, states + 1, branches)
        ]
        chances, rewards = rng.dirichlet([1] * branches), rng.integers(-4, 5, branches)
        return list(zip(chances.tolist(), rewards.tolist(), afters, strict=True))

    return [[listed() for _ in range(actions)] for _ in range(states)]


def penalised_values(outcomes, steps, widths, alpha, scale=None):
    """Risk-neutral Rep-LCB on a table: the reward less the penalty, and the actions at step 0."""
    values = np.zeros(len(outcomes))
    for _ in range(steps):
        table = np.zeros_like(widths)
        for state, action in np.ndindex(widths.shape):
            chances, rewards, afters = zip(*outcomes[state][action], strict=True)
            backed = np.array(rewards) + [0 if after is None else values[after] for after in afters]
            mean = np.dot(chances, backed)
            unit = scale or math.sqrt(np.dot(chances, (backed - mean) ** 2))
            table[state, action] = mean - min(alpha * widths[state, action], 2) * unit
        values = table.max(1)
    return values, table

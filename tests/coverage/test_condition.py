import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st

import worlds
from lowtail.core.grid import Grid
from lowtail.core.parts import Parts
from lowtail.coverage.condition import Span, relative_condition_number
from lowtail.coverage.support import regions, smallest_probability
from lowtail.evaluation.flow import Flow
from lowtail.model.fit import Recipe, fit

OUTCOMES, PHI, KERNEL = worlds.low_rank_world(np.random.default_rng(3))
START, STEPS = np.full(12, 1 / 12), 5
PRACTICE = np.where(np.eye(3)[PHI[:, :, 0].argmin(1)], 0.8, 0.1)
GREEDY = np.eye(3)[PHI[:, :, 0].argmax(1)]


def measured(practice, episodes, gamma=1.0):
    frame = worlds.log(OUTCOMES, episodes, STEPS, practice=practice, start=START)
    data, objective = worlds.transitions(frame, gamma=gamma)
    unseen = data.episodes % 4 == 0
    model = fit(
        Parts(data.take(~unseen)), Recipe(objective, updates=150), np.random.default_rng(0)
    ).model
    rows = model.locate(data)

    def visits(policy):
        table = torch.tensor(policy[model.anchors.states[:, 0].astype(int)]).float()
        return Flow(model.low_rank, objective, Grid(4.0, -6, 8), lambda step, earned: table).visits

    return Span.of(model, objective, rows, torch.from_numpy(unseen)), visits, Parts(data)


def true_number(features, gamma):
    def second_moment(policy):
        states, total = START, 0
        for step in range(STEPS):
            pairs = states[:, None] * policy
            total += gamma**step * np.einsum("sa,sai,saj->ij", pairs, features, features)
            states = np.einsum("sa,sat->t", pairs, KERNEL)
        return total

    return scipy.linalg.eigh(second_moment(GREEDY), second_moment(PRACTICE))[0][-1]


@pytest.fixture(scope="module", params=[1.0, 0.6])
def ample(request):
    return *measured(PRACTICE, 12_000, request.param), request.param


def test_the_number_matches_that_of_the_true_features_at_the_true_rank(ample):
    span, visits, _, gamma = ample
    number = span.condition_number(visits(GREEDY))
    assert span.rank == 3
    assert number == pytest.approx(true_number(PHI, gamma), rel=0.2)
    assert number != pytest.approx(true_number(np.eye(36).reshape(12, 3, 36), gamma), rel=0.2)


def test_the_logging_policy_has_a_number_of_one(ample):
    span, visits, _, _ = ample
    assert span.condition_number(visits(PRACTICE)) == pytest.approx(1, abs=0.05)


def test_support_is_told_in_the_logs_own_terms(ample):
    span, visits, logs, _ = ample
    rows = span.model.locate(logs.first)
    assert smallest_probability(span.model, visits(GREEDY)) == pytest.approx(0.1, abs=0.02)
    found = regions(span.model, rows, logs, visits(np.eye(3)[(np.arange(12) > 5).astype(int)]))
    assert sum(region.logged.sum() for region in found) == len(rows.actions)
    assert sum(region.planned.max() for region in found) > 0.9
    assert abs(found[0].conditions[0].value - 5) <= 1


def test_an_action_that_was_never_logged_there_is_unbounded():
    narrow = PRACTICE.copy()
    narrow[4] = [0.5, 0.5, 0]
    span, visits, _ = measured(narrow, 2000)
    assert math.isinf(span.condition_number(visits(np.eye(3)[[2] * 12])))
    assert math.isfinite(span.condition_number(visits(np.eye(3)[[1] * 12])))


def test_no_ridge_hides_a_direction_outside_the_logs():
    logs = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]])
    assert math.isinf(relative_condition_number(np.eye(3), logs))
    assert relative_condition_number(3 * logs, logs) == pytest.approx(3)


@given(st.integers(0, 10**6))
def test_an_invertible_map_of_the_features_changes_nothing(seed):
    rng = np.random.default_rng(seed)
    policy, logs = (x.T @ x for x in rng.normal(size=(2, 20, 4)))
    change = np.linalg.qr(rng.normal(size=(4, 4)))[0] * 10.0 ** rng.uniform(-4, 4, 4)
    number = relative_condition_number(change.T @ policy @ change, change.T @ logs @ change)
    assert number == pytest.approx(scipy.linalg.eigh(policy, logs)[0][-1], rel=1e-6)

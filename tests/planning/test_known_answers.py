"""Published tasks whose optima are known. Every answer must hold within 0.5%."""

from importlib.metadata import distribution

import numpy as np
import pytest
import torch

import worlds
from lowtail.core.grid import Grid
from lowtail.core.objective import Objective
from lowtail.core.risk import cvar
from lowtail.evaluation.flow import Flow
from lowtail.planning.backup import Rule
from lowtail.planning.sweep import neutral_sweep, sweep
from lowtail.planning.threshold import Curves, Plans


def near(value):
    return pytest.approx(value, rel=0.005, abs=1e-3)


def solve(model, objective, grid):
    plans = sweep(model, objective, grid, Rule(tie=1e-6)), neutral_sweep(model, objective, Rule())
    return plans[0], Curves.of([Plans(*plans, -np.inf)])


def test_the_counterexample_to_risk_level_decomposition():
    """Hau, Delage, Ghavamzadeh and Petrik (2023): decomposition claims 100 and earns 0."""
    gambles = [(0.25, -600, None), (0.75, 600, None)], [(0.5, -100, None), (0.5, 400, None)]
    outcomes = [[gambles[0], [(1.0, 0, None)], gambles[1]], [[(1.0, 200, None)]]]
    model = worlds.true_model(outcomes, start=[0.5, 0.5])
    plan, curves = solve(model, Objective(1, 1), Grid.covering(-600, 600, 12, 100))
    aim = curves.search(0.5)
    assert aim.planned_cvar == near(50)
    assert plan.anchor_actions(aim.threshold, 0, torch.zeros(1))[0, 0] == 2


@pytest.mark.parametrize("horizon", [200, None])
def test_the_discounted_gamblers_ruin(horizon):
    """Hau, Petrik and Ghavamzadeh (2023). The best published CVaR is 8.27."""
    outcomes = [
        [
            [(0.7, 0, min(10, capital + stake)), (0.3, 0, capital - stake)]
            for stake in range(capital + 1)
        ]
        for capital in range(10)
    ] + [[[(1.0, 1, 10)]]]
    model = worlds.true_model(outcomes, start=np.eye(11)[7])
    plan, curves = solve(model, Objective(0.95, horizon), Grid.covering(0, 20, 2000))
    aim = curves.search(0.1)
    assert curves.search(1).planned_mean == near(17.107)
    assert aim.planned_cvar == near(9.03)

    rng, capital, earned = np.random.default_rng(0), np.full(200_000, 7), np.zeros(200_000)
    for step in range(150):
        sums, which = np.unique(earned, return_inverse=True)
        stake = plan.anchor_actions(aim.threshold, step, torch.tensor(sums)).numpy()[capital, which]
        earned += 0.95**step * (capital == 10)
        capital = np.minimum(10, capital + np.where(rng.random(len(stake)) < 0.7, stake, -stake))
    assert cvar(earned, 0.1) == pytest.approx(9.03, abs=0.15)


def betting():
    def bets(purse, stake):
        ends = [(p, min(100, purse + k * stake)) for p, k in [(0.7, 1), (0.05, 10), (0.25, -1)]]
        return [(p, end - purse, end) for p, end in ends]

    outcomes = [[bets(purse, stake) for stake in range(min(purse, 5) + 1)] for purse in range(101)]
    return worlds.true_model(outcomes, start=np.eye(101)[5]), Grid.covering(-100, 100, 200, 1)


def inventory():
    def days(stock, before, order):
        demands = [min(20, max(0, before + change)) for change in range(-5, 6)]
        left = [max(0, stock + order - demand) for demand in demands]
        pairs = zip(demands, left, strict=True)
        return [(1 / 11, 3 * (stock + order - n) - order - n, 21 * n + d) for d, n in pairs]

    outcomes = [
        [days(n, d, order) for order in range(21 - n)] for n in range(21) for d in range(21)
    ]
    return worlds.true_model(outcomes, start=np.eye(441)[10]), Grid.covering(-250, 450, 700, 1)


@pytest.mark.parametrize(
    ("task", "answers"),
    [(betting, (0, 3.6624, 36.6186)), (inventory, (13.6014, 39.8290, 163.9157))],
)
def test_the_tasks_of_rigter_and_others(task, answers):
    """Rigter, Duckworth, Lacerda and Hawes (2022)."""
    model, grid = task()
    curves = solve(model, Objective(1, 10), grid)[1]
    assert [curves.search(tau).planned_cvar for tau in (0.02, 0.2, 1)] == list(map(near, answers))


def test_icu_sepsis():
    """Choudhary, Gupta and Thomas (2024): survival at random, under clinicians, and at best."""
    tables = np.load(distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz"))
    living, survived, kernel = 713, 714, tables["tx_mat"]
    outcomes = [
        [
            [(row[t], t == survived, t if t < living else None) for t in np.flatnonzero(row)]
            for row in rows
        ]
        for rows in kernel[:living]
    ]
    model, objective = worlds.true_model(outcomes, tables["d_0"][:living]), Objective(1, 500)

    def survival(chances):
        table = torch.tensor(chances[:living]).float()
        flow = Flow(model, objective, Grid.covering(-1, 0, 1, 1), lambda step, earned: table)
        return flow.returns @ flow.chances

    assert float(neutral_sweep(model, objective, Rule()).mean[0]) == near(0.875)
    assert survival(tables["expert_policy"]) == near(0.782)
    assert survival(np.full((living, 25), 1 / 25)) == near(0.780)

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

import worlds
from lowtail.core.parts import Parts
from lowtail.model.disasters import disasters, posterior_rates, shared_risks
from lowtail.model.fit import Recipe, fit


def estimated(hits, rows, usual):
    return posterior_rates(*(torch.tensor(each) for each in (hits, rows, usual))).numpy()


def test_rates_come_close_to_those_of_bayes_with_the_true_prior():
    rng, levels, rows = np.random.default_rng(0), np.array([0.01, 0.1]), np.full(3000, 40)
    usual = rng.integers(2, size=len(rows))
    risky = np.where(usual, 0.9, 0.1)
    hits = rng.binomial(rows, levels[(rng.random(len(rows)) < risky).astype(int)])
    odds = np.column_stack([1 - risky, risky]) * binom.pmf(hits[:, None], 40, levels)
    exact = odds @ levels / odds.sum(1)
    assert np.abs(estimated(hits, rows, usual) - exact).mean() < 0.009
    assert np.abs(estimated(hits, rows, 0 * usual) - exact).mean() > 0.012
    assert np.abs(hits / rows - exact).mean() > 0.018


def test_all_or_nothing_risks_stay_apart():
    rng, rows = np.random.default_rng(0), np.full(200, 100)
    hits = rng.binomial(rows, np.arange(200) % 2 / 3)
    rates = estimated(hits, rows, 0 * rows)
    assert rates[::2].max() < 0.001
    assert rates[1::2].mean() == pytest.approx(1 / 3, abs=0.02)


def test_with_many_rows_the_counts_decide():
    rates, rows = np.geomspace(1e-4, 0.9, 50), np.full(50, 1e7)
    assert estimated(rates * rows, rows, 0 * rows) == pytest.approx(rates, rel=0.02)


def test_a_disaster_is_rare_and_set_apart():
    ordinary, rows = torch.linspace(0, 10, 100), torch.full((101,), 30.0)
    assert disasters(torch.cat([torch.tensor([-20]), ordinary]), rows).nonzero().tolist() == [[0]]
    assert not disasters(torch.cat([torch.tensor([-1]), ordinary]), rows).any()
    assert not disasters(torch.cat([torch.tensor([30]), ordinary]), rows).any()
    assert not disasters(torch.tensor([-20.0, 0]), torch.tensor([400, 600])).any()
    assert not disasters(torch.zeros(1), torch.ones(1)).any()


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(1, 12))
def test_sharing_leaves_distributions_with_the_ordinary_odds_unchanged(seed, pairs):
    rng, rewards = np.random.default_rng(seed), [-30, -20, 1, 2]
    counts = rng.integers(1, 30, (pairs, 4)) * (rng.random((pairs, 4)) < 0.6)
    counts[:, 0] += ~counts.any(1) | (np.arange(pairs) == 0)
    sizes = counts.sum(1)
    listed = [
        [[(n / sum(row), reward, None) for n, reward in zip(row, rewards, strict=True) if n]]
        for row in counts
    ]
    before = worlds.true_model(listed).outcomes
    bad, each = before.rewards < 0, torch.eye(len(before.rewards))
    after = shared_risks(before, bad, torch.ones(len(bad)), torch.tensor(sizes))
    old, new = (outcomes.integrate(each)[1] for outcomes in (before, after))
    assert new.min() >= 0
    torch.testing.assert_close(new.sum(1), torch.ones(pairs))
    odds = [torch.nn.functional.normalize(table[:, ~bad], p=1) for table in (old, new)]
    torch.testing.assert_close(*odds)


def test_a_fit_sees_the_risk_in_pairs_that_were_lucky():
    count = 30
    listed = [[(0.97 / count, 1, to) for to in range(count)] + [(0.03, -20, None)]] * 3
    frame = worlds.log([listed] * count, 600, 8, start=np.full(count, 1 / count))
    data, objective = worlds.transitions(frame)
    recipe = Recipe(objective, family="block", updates=20, exploring=True)
    fitted = fit(Parts(data), recipe, np.random.default_rng(0))

    def risks(model):
        weights = model.outcomes.integrate((model.outcomes.rewards < 0).float()[:, None])
        return model.low_rank.at(0)[0].combine(*weights)

    counted = fitted.draft.plain(fitted.sums)
    assert risks(counted).min() < 0.002
    assert risks(fitted.model).min() > 0.015
    assert fitted.model.doubt < counted.doubt

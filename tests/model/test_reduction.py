import numpy as np
import polars as pl
import torch

import worlds
from lowtail.core.parts import Parts
from lowtail.model.fit import Recipe, fit
from lowtail.model.reduction import leading_directions


def test_the_basis_gives_the_best_predictions_of_its_rank():
    rng = np.random.default_rng(0)
    raw = np.column_stack([np.ones(400), rng.normal(size=(400, 19))])
    tests = raw[:, 1:4] @ rng.normal(size=(3, 10)) + 0.1 * rng.normal(size=(400, 10))
    white, tests = np.linalg.qr(raw)[0], tests - tests.mean(0)
    basis = leading_directions(torch.tensor(white.T), torch.tensor(tests), 4).numpy()
    left, sizes, right = np.linalg.svd(raw @ np.linalg.lstsq(raw, tests)[0], full_matrices=False)
    best = left[:, :3] * sizes[:3] @ right[:3]

    def predicted(features):
        return features @ (features.T @ tests)

    np.testing.assert_allclose(predicted(white @ basis), best, atol=1e-8)
    assert np.abs(predicted(white[:, -4:]) - best).max() > 1


def test_a_reduced_model_is_smaller_and_predicts_as_the_full_one():
    rng, shape = np.random.default_rng(0), (800, 5)
    x, action = rng.normal(size=shape).cumsum(1), rng.integers(3, size=shape)
    columns = {"episode": np.indices(shape)[0], "obs_0": x, "action": action}
    columns["reward"] = np.sin(x) * action + rng.normal(size=shape) * (1 + action)
    data, objective = worlds.transitions(pl.DataFrame({k: v.ravel() for k, v in columns.items()}))
    fitted = fit(Parts(data), Recipe(objective, family="smooth", updates=60), rng)
    full, reduced = fitted.draft.plain(fitted.sums), fitted.model
    after = torch.tensor(full.anchors.states[:, 0]).float()[full.outcomes.successors]
    values = torch.column_stack([after**0, after, (-full.outcomes.rewards).relu()])
    old, new = (
        model.low_rank.at(0)[0].combine(*model.outcomes.integrate(values)).flatten(0, 1)
        for model in (full, reduced)
    )
    assert 3 * reduced.feature_map.dense_size < full.feature_map.dense_size
    assert (new[:, 0] - 1).abs().max() < 1e-3
    assert ((new - old).std(0) < 0.1 * old.std(0))[1:].all()

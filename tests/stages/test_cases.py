"""Awkward logs, carried through every stage to a decision and a verdict."""

import json

import numpy as np
import polars as pl
import pytest

import lowtail
import oracles
import worlds

pytestmark = pytest.mark.usefixtures("untracked")
LOG = worlds.log(worlds.GAMBLE, 1200, 3)
RNG = np.random.default_rng


def run(frame, out="run", **settings):
    result = lowtail.run(frame, out, **{"baselines": "none", "updates": 100} | settings)
    text = (result.path / "summary.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail) == result.summary
    assert result.report.is_file()
    return result.summary, lowtail.load_policy(out, phi=settings.get("phi"))


def true_cvar(policy, tau, steps=3, gamma=1.0, scale=1, label=lambda action: action):
    def act(state, step, earned):
        return label(policy.act([[state]], step, scale * earned)[0])

    return oracles.tail_mean(oracles.distribution_under(worlds.GAMBLE, act, steps, gamma), tau)


def bandit(rows=600, **columns):
    return pl.DataFrame({"episode": np.arange(rows)} | columns)


def test_the_policy_is_near_the_optimum_and_its_interval_holds_the_truth():
    summary, policy = run(LOG, tau=0.2)
    ours, true = summary["policies"]["rep-lcb"], true_cvar(policy, 0.2)
    assert true == pytest.approx(oracles.best_cvar(worlds.GAMBLE, 3, 1, 0.2), abs=0.2)
    assert ours["cvar"]["low"] <= true <= ours["cvar"]["high"]
    assert (ours["verdict"], summary["recommended"]) == ("better", "rep-lcb")
    assert all(check["passed"] for check in summary["evaluation"]["self_check"].values())
    assert summary["evaluation"]["propensities"] == "estimated"
    assert true_cvar(lowtail.load_policy("run", tau=1), 0.2) < true - 3


def test_larger_units_and_costs_give_the_same_policy_in_the_users_terms():
    plain, policy = run(LOG, tau=0.2)
    costs = LOG.with_columns(loss=-1000 * pl.col("reward")).drop("reward")
    summary, in_costs = run(costs, "costs", tau=0.2, cost="loss")
    assert true_cvar(in_costs, 0.2, scale=-1000) == pytest.approx(true_cvar(policy, 0.2))
    assert in_costs.threshold == pytest.approx(-1000 * policy.threshold)
    for name in ("logged", "rep-lcb"):
        reward, cost = (each["policies"][name]["cvar"] for each in (plain, summary))
        assert cost["estimate"] == pytest.approx(-1000 * reward["estimate"], abs=100)
        assert cost["low"] < cost["estimate"] < cost["high"]
    assert summary["policies"]["rep-lcb"]["cvar_difference"]["high"] < 0
    assert summary["recommended"] == "rep-lcb"


def test_ragged_episodes_need_no_padding():
    rewards = [0, 1, 0, 0, -1, *[0] * 6, 1]
    frame = pl.DataFrame({"episode": np.repeat([0, 1, 2], [2, 3, 7]), "reward": rewards})
    summary, _ = run(frame.with_columns(obs_0=np.arange(12) % 5, action=np.arange(12) % 2))
    assert summary["policies"]["logged"]["mean"]["estimate"] == pytest.approx(1 / 3)
    assert summary["policies"]["rep-lcb"]["verdict"] == "cannot tell"


def test_one_episode_is_planned_on_but_not_judged():
    summary, policy = run(worlds.log(worlds.GAMBLE, 1, 40, practice=[[1, 0], [1, 0]]))
    assert summary["policies"]["rep-lcb"]["cvar"]["estimate"] is None
    assert summary["recommended"] == "logged"
    assert policy.act([[0]], 0, 0).tolist() == [0]


def test_a_shorter_horizon_scores_the_first_steps():
    summary, _ = run(LOG, horizon=1, tau=1)
    first = LOG.filter(step=0)["reward"].mean()
    assert summary["policies"]["logged"]["mean"]["estimate"] == pytest.approx(first)
    assert summary["policies"]["rep-lcb"]["mean"]["estimate"] == pytest.approx(1.9, abs=0.5)


def test_loose_rows_with_a_known_reward_are_planned_for_ever():
    loose = LOG.drop("episode", "step").rename({"reward": "sold"})
    summary, policy = run(loose, reward="2 * sold", gamma=0.5, horizon="inf", tau=0.2)
    assert summary["objective"]["horizon"] is None
    assert summary["policies"]["logged"]["source"] == "model"
    assert not summary["policies"]["rep-lcb"]["cross_checks"]
    assert true_cvar(policy, 0.2, 9, 0.5, 2) > 0.2
    assert policy.act([[0]], step=5000, reward_so_far=1.0).shape == (1,)


def test_an_action_never_logged_in_a_state_is_never_chosen_there():
    state = np.repeat(["here", "there"], [100, 500])
    action = np.where((state == "there") & (RNG(0).random(600) < 0.5), "B", "A")
    _, policy = run(bandit(place=state, action=action, reward=np.where(action == "A", -5.0, 5.0)))
    decisions = policy.decide(pl.DataFrame({"place": ["here", "there", "elsewhere"]}))
    assert decisions.actions.tolist()[:2] == ["A", "B"]
    assert decisions.runner_up.tolist() == [None, "A", None]
    assert decisions.supported.tolist() == [True, True, False]


def test_a_state_unlike_any_logged_gets_current_practice_and_a_flag():
    x, rare = RNG(0).normal(size=600), RNG(1).random(600) < 0.25
    _, policy = run(bandit(x=x, action=np.where(rare, "rare", "usual"), reward=x + 3 * rare))
    decisions = policy.decide([[0.0], [400.0]])
    assert decisions.actions.tolist() == ["rare", "usual"]
    assert decisions.supported.tolist() == [True, False]


def test_allowed_actions_are_obeyed_in_planning_evaluation_and_serving():
    rng = RNG(0)
    free = rng.random(2000) < 0.5
    action = np.where(free & (rng.random(2000) < 0.5), "gold", rng.choice(["iron", "tin"], 2000))
    reward = np.select([action == "gold", action == "iron"], [10.0, 2.0], 0.0)
    allowed = [["gold", "iron", "tin"] if each else ["iron", "tin"] for each in free]
    frame = bandit(2000, x=rng.integers(0, 2, 2000), action=action, reward=reward, allowed=allowed)
    summary, policy = run(frame, tau=1, baselines="bc", baseline_updates=50)
    assert summary["policies"]["rep-lcb"]["mean"]["estimate"] == pytest.approx(6, abs=0.4)
    masks = [["gold", "tin"], ["iron", "tin"], ["tin"]]
    assert policy.act([[0]] * 3, allowed=masks).tolist() == ["gold", "iron", "tin"]
    assert lowtail.load_policy("run", "bc").act([[0]], allowed=["gold"]).tolist() == ["gold"]


def test_joint_and_binned_actions_come_back_in_the_users_labels():
    rng = RNG(0)
    dose, route = rng.uniform(0, 10, 3000), rng.choice(["oral", "drip"], 3000)
    reward = -((dose - 7) ** 2) + 9 * (route == "drip")
    frame = bandit(3000, x=rng.integers(0, 2, 3000), dose=dose, route=route, reward=reward)
    _, policy = run(frame, action="dose,route", baselines="cql", baseline_updates=50)
    (amount, way), *_ = policy.act([[1]]).tolist()
    assert (amount, way) == (pytest.approx(7, abs=1), "drip")
    assert lowtail.load_policy("run", "cql").act([[1]]).shape == (1, 2)


@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_deterministic_logging_policy_shows_no_alternatives(noise):
    x = RNG(0).integers(0, 6, 4000) + noise * RNG(1).random(4000)
    frame = bandit(4000, obs_0=x, action=x > 2.5, reward=x + RNG(2).normal(size=4000))
    summary, _ = run(frame)
    assert "alternatives cannot be judged" in summary["policies"]["rep-lcb"]["reason"]
    assert summary["recommended"] == "logged"


def test_two_valued_returns_are_decided_by_the_chance_of_the_bad_one():
    action = RNG(0).integers(0, 2, 3000)
    reward = 1.0 * (RNG(1).random(3000) < 0.5 + 0.25 * action)
    summary, policy = run(bandit(3000, x=RNG(2).integers(0, 3, 3000), action=action, reward=reward))
    logged, ours = summary["policies"]["logged"], summary["policies"]["rep-lcb"]
    assert (ours["verdict"], ours["decided_by"]) == ("better", "mean")
    assert "CVaR cannot separate" in ours["reason"]
    chances = logged["worst_outcome_chance"], ours["worst_outcome_chance"]
    assert chances == pytest.approx((0.375, 0.25), abs=0.04)
    assert policy.act([[0], [1], [2]]).tolist() == [1, 1, 1]


def test_rewards_that_never_vary_give_no_winner():
    summary, _ = run(LOG.with_columns(reward=0.0))
    assert summary["policies"]["rep-lcb"]["cvar"]["estimate"] == pytest.approx(0, abs=1e-6)
    assert summary["recommended"] == "logged"


def test_history_reaches_a_live_episode():
    rng = RNG(0)
    cue, action = rng.integers(0, 2, 1000), rng.integers(0, 2, (1000, 2))
    shown = np.column_stack([cue, np.full(1000, 2)])
    reward = np.column_stack([np.zeros(1000), action[:, 1] == cue])
    columns = {
        "episode": np.indices((1000, 2))[0],
        "cue": shown,
        "action": action,
        "reward": reward,
    }
    _, policy = run(pl.DataFrame({k: v.ravel() for k, v in columns.items()}), history=1, tau=1)
    for first in (0, 1):
        episode = policy.episode()
        episode.act({"cue": first})
        episode.record(0)
        assert (episode.step, episode.act({"cue": 2})) == (1, first)


def test_a_supplied_phi_makes_a_linear_mdp():
    def phi(states, action):
        return np.eye(4)[2 * states["obs_0"].to_numpy() + action]

    summary, policy = run(LOG, tau=0.2, phi=phi)
    assert {member["class"] for member in summary["fit"]["members"]} == {"linear"}
    assert true_cvar(policy, 0.2) == pytest.approx(
        oracles.best_cvar(worlds.GAMBLE, 3, 1, 0.2), abs=0.2
    )
    with pytest.raises(lowtail.InputError, match="--phi"):
        lowtail.load_policy("run")


def test_policies_of_ones_own_are_judged_beside_ours():
    def cautious(states, step, reward_so_far):
        return np.zeros(len(states), int)

    summary, _ = run(LOG.with_columns(bold=1), tau=0.2, policy=cautious, compare="bold")
    for name, action, verdict in (("cautious", 0, "better"), ("bold", 1, "worse")):
        law = oracles.distribution_under(worlds.GAMBLE, lambda *_, a=action: a, 3)
        entry = summary["policies"][name]
        assert entry["cvar"]["low"] <= oracles.tail_mean(law, 0.2) <= entry["cvar"]["high"]
        assert entry["verdict"] == verdict


@pytest.mark.parametrize("family", ["block", "smooth"])
def test_a_large_steady_income_does_not_drown_the_tail(family):
    endless = [[[(p, r, s or 0) for p, r, s in listed] for listed in row] for row in worlds.GAMBLE]
    frame = worlds.log(endless, 1500, 3).with_columns(pl.col("reward") + 5000)
    jitter = pl.Series(RNG(0).normal(0, 0.01, len(frame)))
    summary, policy = run(
        frame.with_columns(pl.col("reward") + jitter), tau=0.5, model_class=family
    )

    def act(state, step, earned):
        return policy.act([[state]], step, earned + 5000 * step)[0]

    true = oracles.tail_mean(oracles.distribution_under(endless, act, 3), 0.5)
    assert true == pytest.approx(oracles.best_cvar(endless, 3, 1, 0.5), abs=0.4)
    interval = summary["policies"]["rep-lcb"]["cvar"]
    assert true - 2 < interval["low"] - 15_000 <= true <= interval["high"] - 15_000 < true + 2


def test_rewards_beyond_single_precision_are_refused():
    with pytest.raises(lowtail.InputError, match="Change its unit"):
        run(LOG.with_columns(pl.col("reward") * 1e20))

from dataclasses import replace

import numpy as np
import pytest

from lowtail.evaluation.assess import Assessment
from lowtail.evaluation.figures import Figure
from lowtail.evaluation.verdict import Evidence, Verdict, levels, recommend, verdict

NOISE = np.resize([1.0, -1.0], 400) / 20


def scoring(cvar, error=0.0, mean=2.0, returns=(-3, 0, 3), chances=(0.05, 0.45, 0.5)):
    figures = Figure(cvar, error * NOISE), Figure(mean, 0.01 * NOISE)
    return Assessment(*figures, np.array(returns, float), np.array(chances))


EVIDENCE = Evidence(scoring(-1), 0.1, 400, (-5.0, 5.0), 0.05, False, True)


@pytest.mark.parametrize(
    ("cvar", "error", "word"), [(1, 0.5, "better"), (-3, 0.5, "worse"), (1, 2, "cannot tell")]
)
def test_the_verdict_follows_the_interval_of_the_difference(cvar, error, word):
    assert verdict(scoring(cvar, error), EVIDENCE).word == word
    assert (scoring(cvar, error).cvar - EVIDENCE.practice.cvar).value == cvar + 1


def test_cannot_tell_says_how_many_episodes_would_settle_it():
    assert "about 3.9 times as many" in verdict(scoring(1, 2), EVIDENCE).reason


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"episodes": 50}, "at least 100 episodes"),
        ({"deterministic": True}, "alternatives cannot be judged"),
        ({"bounds": (-5.0, 0.5)}, "invalid"),
    ],
)
def test_a_clear_gain_cannot_win_on_unfit_evidence(change, cause):
    said = verdict(scoring(1, 0.01), replace(EVIDENCE, **change))
    assert said.word == "cannot tell"
    assert cause in said.reason


def test_the_mean_decides_where_the_tail_is_all_the_worst_outcome():
    practice = scoring(-5, returns=(-5, 0, 5), chances=(0.37, 0.3, 0.33))
    evidence = replace(EVIDENCE, practice=practice)
    said = verdict(scoring(-5, mean=3), evidence)
    assert (said.word, said.by_mean) == ("better", True)
    assert "37.0%" in said.reason
    room_to_fall = replace(evidence, bounds=(-50.0, 5.0))
    assert verdict(scoring(-5, 1.0, mean=3), room_to_fall).word == "cannot tell"


def test_more_candidates_buy_no_false_winner():
    rng, names = np.random.default_rng(0), ["ours", *map(str, range(19))]
    confidence = levels(names, "ours")

    def false_winners(level_of):
        wins = 0
        for draws in rng.normal(size=(300, len(names))):
            said = {
                name: verdict(scoring(-1 + 0.1 * z, 0.1), EVIDENCE, level_of(name))
                for name, z in zip(names, draws, strict=True)
            }
            wins += recommend(said, "ours", "logged") != "logged"
        return wins / 300

    assert false_winners(confidence.get) <= 0.07
    assert false_winners(lambda name: 0.95) > 0.25


def test_the_primary_policy_is_preferred_among_winners():
    said = {"ours": Verdict("better", "", margin=1), "other": Verdict("better", "", margin=2)}
    assert recommend(said, "ours", "logged") == "ours"
    assert recommend(said | {"ours": Verdict("cannot tell", "")}, "ours", "logged") == "other"

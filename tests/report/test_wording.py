import pytest

from lowtail.report.wording import figure, headline, parts, percent


def interval(estimate, low, high):
    return {"estimate": estimate, "low": low, "high": high}


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ((5.6123, 4.1321, 6.7891), "5.6 (4.1 to 6.8)"),
        ((1000.52, 1000.41, 1000.63), "1,000.52 (1,000.41 to 1,000.63)"),
        ((3246.4, 2033.2, 4549.1), "3,246 (2,033 to 4,549)"),
        ((0.0, -0.0, 0.0), "0 (0 to 0)"),
        ((2.0, None, 3.0), "2 (unknown to 3)"),
        ((None, None, None), "unknown"),
    ],
)
def test_a_figure_has_the_digits_that_its_interval_bears(values, text):
    assert figure(interval(*values)) == text


def test_a_bound_near_zero_keeps_its_side():
    assert parts(interval(1.46, 0.018, 3.03), signed=True) == ("+1.5", "+0.018 to +3.0")
    assert parts(interval(1.46, -0.018, 3.03), signed=True)[1] == "-0.018 to +3.0"


def test_a_share_rounds_to_all_or_nothing_only_if_it_is():
    shown = [percent(share) for share in (0, 1e-5, 0.028, 0.369, 0.9999, 1)]
    assert shown == ["0%", "under 0.1%", "2.8%", "37%", "over 99%", "100%"]


@pytest.mark.parametrize(
    ("verdict", "decided_by", "said"),
    [
        ("better", "cvar", "the worst 10% of episodes, total margin averages 5.6 (4.1 to 6.8)"),
        ("better", "mean", "all episodes, total margin averages 17.0 (15.8 to 18.1)"),
        ("worse", "cvar", "Keep current practice: the planned policy is worse."),
        ("cannot tell", "cvar", "Keep current practice: these logs cannot tell"),
    ],
)
def test_the_headline_gives_the_figure_that_decided(verdict, decided_by, said):
    planned = {"cvar": interval(5.6, 4.1, 6.8), "mean": interval(17, 15.8, 18.1)}
    summary = {
        "recommended": "rep-lcb" if verdict == "better" else "logged",
        "objective": {"tau": 0.1, "sense": "reward"},
        "policies": {
            "logged": {"cvar": interval(0.9, 0.4, 1.3), "mean": interval(9, 8, 10)},
            "rep-lcb": planned | {"verdict": verdict, "decided_by": decided_by},
        },
    }
    assert said in headline(summary, "margin")

import polars as pl
import pytest

import lowtail
from lowtail.report.page import render
from lowtail.report.tables import departures
from lowtail.report.wording import figure, parts
from lowtail.store.run_reader import RunReader
from report.samples import COST, OWN, QUICK, RISKY, SAFE, SCRIPT, Page, awkward_logs, edited

UNKNOWN = dict.fromkeys(("estimate", "low", "high"))


@pytest.fixture(scope="module")
def page(awkward):
    return Page((awkward / "report.html").read_text(encoding="utf-8"))


def with_policy(path, name, **facts):
    return Page(render(edited(path, lambda summary: summary["policies"][name].update(facts))))


def test_the_verdict_comes_first_and_the_technical_sections_last(page, awkward):
    plain = ["verdict", "policies", "returns", "departures", "trust"]
    assert page.sections == [*plain, "estimates", "plan", "coverage", "fit", "ingest"]
    planned = RunReader(awkward).summary["policies"]["rep-lcb"]
    assert page["verdict"].startswith("The planned policy (rep-lcb) is better")
    for said in figure(planned["cvar"]), planned["reason"], "lower is better", "would change it":
        assert said in page["verdict"]
    assert "Hidden confounding is assumed away" in page["trust"]
    assert "average of four members" in page["trust"]


def test_every_policy_has_its_intervals(page, awkward):
    for entry in RunReader(awkward).summary["policies"].values():
        for name, section in ("cvar", "policies"), ("mean", "policies"), ("var", "estimates"):
            assert " ".join(parts(entry[name])) in page[section]


def test_names_stay_text_and_nothing_is_fetched(page):
    assert not {"script", "img", "link", "iframe"} & set(page.tags)
    targets = [value for name, value in page.attributes if name.endswith(("href", "src"))]
    assert all(target.startswith("#") for target in targets)
    assert all(name in page["departures"] for name in (SCRIPT, RISKY, SAFE))
    assert f"Total {COST} (lower is better)" in page["returns"]
    assert OWN in page["policies"] and OWN in page["returns"]


def test_the_page_is_the_same_every_time(awkward):
    assert render(RunReader(awkward)) == (awkward / "report.html").read_text(encoding="utf-8")


def test_the_planner_s_figures_appear_only_under_their_warning(awkward):
    def plant(summary):
        for entry in summary["policies"]["rep-lcb"], *summary["frontier"]:
            entry.update(planned_cvar=987654.0, planned_mean=987654.0)

    page = Page(render(edited(awkward, plant)))
    assert [name for name in page.sections if "987,654" in page[name]] == ["plan"]
    assert "not estimates of performance" in page["plan"]


@pytest.mark.parametrize("change", [-1.0, 1.0])
def test_a_safer_policy_that_costs_more_on_average_says_so(awkward, change):
    difference = {"estimate": change, "low": change - 0.5, "high": change + 0.5}
    page = with_policy(awkward, "rep-lcb", mean_difference=difference)
    assert ("The price" in page["verdict"]) == (change > 0)


def test_invalid_and_unknown_figures_are_marked(page, awkward):
    coverage = {"status": "unbounded", "relative_condition_number": None}
    marked = with_policy(awkward, OWN, valid=False, cvar_difference=UNKNOWN, coverage=coverage)
    assert "invalid estimate" in marked["policies"] and "unknown" in marked["policies"]
    assert "unbounded" in marked["estimates"].partition("VaR is")[0]
    assert "invalid estimate" not in page["policies"]


def test_cross_checks_are_shown_or_set_aside_with_the_reason(awkward):
    both = dict.fromkeys(("cvar", "mean"), UNKNOWN | {"estimate": 7.25, "low": 7.0, "high": 7.5})
    checks = dict.fromkeys(("importance_sampling", "doubly_robust"), both)
    shown = with_policy(awkward, OWN, cross_checks=checks)["estimates"]
    assert shown.count("7.25 7.00 to 7.50") == 4 and "not logged, and so are estimated" in shown
    aside = with_policy(awkward, OWN, cross_checks={}, effective_sample_size=1.006)
    assert "Set aside: an effective sample size of 1.01" in aside["estimates"]


def test_a_blind_tail_and_a_failed_self_check_are_explained_at_the_top(awkward):
    def blind(summary):
        summary["recommended"] = "logged"
        summary["policies"]["logged"]["worst_outcome_chance"] = 0.369
        summary["policies"]["rep-lcb"].update(verdict="cannot tell", decided_by="mean")
        summary["evaluation"]["self_check"]["cvar"]["passed"] = False

    page = Page(render(edited(awkward, blind)))
    for said in "37% of episodes end with the worst", "average of all episodes", "failed its self":
        assert said in page["verdict"]
    assert "Chance of the worst outcome" in page["policies"]
    assert "not advice" in page["departures"]


def test_a_hundred_actions_and_many_policies_are_all_there(awkward):
    def crowd(summary):
        shares = {"rows": 12, "logged_share": 0.01, "policy_share": 0.01}
        summary["coverage"]["actions"] = [{"action": f"dose {i};"} | shares for i in range(100)]
        summary["policies"] |= {f"rule {i};": summary["policies"][OWN] for i in range(30)}

    page = Page(render(edited(awkward, crowd)))
    assert all(f"dose {i};" in page["coverage"] for i in range(100))
    assert all(f"rule {i};" in page["policies"] for i in range(30))
    assert "90 more" in page["coverage"] and "lucky winner" in page["policies"]


def test_departures_come_largest_first_and_name_both_sides():
    even = dict.fromkeys(map(str, range(100)), 0.01)
    moved = dict.fromkeys(even, 0.0) | {"7": 1.0}
    places = ("same", 0.9, even), ("never", 0.0, moved), ("moved", 0.1, moved)
    rows = departures([{"where": w, "share": s, "logged": even, "policy": p} for w, s, p in places])
    assert [(row["where"], len(row["less"])) for row in rows] == [("moved", 1), ("same", 0)]
    assert [change.action for change in rows[0]["more"]] == ["7"]


def page_of(logs, folder, **settings):
    result = lowtail.run(logs.drop(OWN), out=folder, reward=COST, **QUICK | settings)
    assert result.tracking_problem is None
    return Page(result.report.read_text(encoding="utf-8"))


@pytest.fixture
def _same_store(awkward, monkeypatch):
    """Making a store takes longer than these runs."""
    monkeypatch.chdir(awkward.parent)


@pytest.mark.usefixtures("_same_store")
def test_loose_rows_with_no_horizon_at_tau_one(tmp_path):
    logs = awkward_logs(100).drop("episode", "step").rename({SCRIPT: "obs_0"})
    logs = logs.with_columns(next_obs_0=pl.col("obs_0").reverse())
    page = page_of(logs, tmp_path / "run", gamma=0.5, horizon="inf", tau=1)
    for said in "no time limit", "by the model's estimate", "not linked into episodes":
        assert said in page["verdict"]
    assert "Left out" in page["trust"] and "too few whole episodes" in page["estimates"]
    assert "worst 100%" not in " ".join(page[name] for name in page.sections)


@pytest.mark.usefixtures("_same_store")
def test_a_single_episode_is_called_untested(tmp_path):
    page = page_of(awkward_logs(1, 60), tmp_path / "run", gamma=0.5, horizon=4)
    assert page["verdict"].startswith("Keep current practice")
    assert "untested" in page["trust"] and "returns" not in page.sections
    alone = Page(render(edited(tmp_path / "run", lambda s: s["policies"].pop("logged", None))))
    assert "none could be held out" in alone["verdict"]

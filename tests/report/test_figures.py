import re
from xml.etree import ElementTree

import numpy as np
import pytest

from lowtail.report.canvas import WASH, shorten
from lowtail.report.distributions import histograms, returns_figure
from lowtail.report.figures import stage_figures, undominated
from lowtail.store.records import STAGES
from report.samples import OWN

SVG = "{http://www.w3.org/2000/svg}"


def texts(svg):
    return [element.text for element in ElementTree.fromstring(svg).iter(f"{SVG}text")]


def test_each_stage_has_its_figures_as_well_formed_svg(awkward):
    figures = {stage: stage_figures(awkward, stage) for stage in STAGES}
    assert list(figures["plan"]) == ["threshold_search", "frontier"]
    assert figures["ingest"] == figures["baselines"] == figures["report"] == {}
    assert "Eigenvalue" in texts(figures["coverage"]["spectrum"])
    assert OWN in texts(figures["evaluate"]["returns"])
    for svg in figures["plan"].values():
        assert any("not estimates of performance" in text for text in texts(svg))


def test_the_tail_takes_only_its_share_of_a_tied_value():
    (found,) = histograms([[-1.0] * 20 + [1.0] * 80], tau=0.25)
    assert found.shares[found.shares > 0] == pytest.approx([0.2, 0.8])
    assert found.tail[found.shares > 0] == pytest.approx([0.2, 0.05])


def test_whole_numbers_fill_their_bins_evenly():
    (found,) = histograms([np.arange(99.0).tolist()], tau=0.1)
    assert found.shares[found.shares > 0] == pytest.approx(np.full(33, 1 / 33))


@pytest.mark.parametrize("cost", [False, True])
def test_the_shaded_tail_of_a_cost_is_the_high_one(cost):
    worst_first = np.arange(100.0)[:: -1 if cost else 1].tolist()
    root = ElementTree.fromstring(returns_figure({"a": worst_first}, {}, 0.1, "total", cost))
    shaded = next(e for e in root.iter() if WASH in e.get("style", ""))
    outline = shaded.get("d") or next(
        e.get("d") for e in root.iter() if f"#{e.get('id')}" in shaded.attrib.values()
    )
    across = np.array(re.findall(r"-?[\d.]+", outline)[::2], float)
    middle = float(root.get("viewBox").split()[2]) / 2
    assert ((across > middle) == cost).all()


def test_one_value_and_unprintable_names_still_draw():
    assert "a b 漢字" in texts(returns_figure({"a\x00b 漢字": [3.0] * 400}, {}, 0.1, "$x^$", False))


def test_wide_letters_count_double_towards_a_label():
    assert (shorten("x" * 10, 10), shorten("漢" * 10, 10)) == ("x" * 10, "漢" * 4 + "…")


def test_the_frontier_drops_plans_that_are_worse_on_both_counts():
    tails, means = np.array([1.0, 5, 3, 2, 0]), np.array([1.0, 2, 6, 5, 9])
    assert undominated(tails, means) == [1, 2, 4]

"""Small runs for the report's tests, and ways to read a page."""

from html.parser import HTMLParser

import numpy as np
import polars as pl

import lowtail
from lowtail.store.run_reader import RunReader

SCRIPT = "<script>"
COST = "</text><script>$1 $x"
RISKY, SAFE = "<img src=x onerror=alert(1)>", "安全 $5 & $\\frac"
OWN = "</svg><script>alert($a$)"
QUICK = {"updates": 20, "budgets": 24, "baselines": "none"}


def awkward_logs(episodes=400, steps=3):
    """Costs, with markup in every name. The risky action is cheap, but at times ruinous."""
    rng, rows = np.random.default_rng(0), episodes * steps
    exposed, risky = rng.integers(2, size=rows), rng.random(rows) < 0.5
    ruin = (exposed == 1) & (rng.random(rows) < 0.15)
    return pl.DataFrame(
        {
            "episode": np.arange(rows) // steps,
            "step": np.arange(rows) % steps,
            SCRIPT: exposed,
            "action": np.where(risky, RISKY, SAFE),
            COST: np.where(risky, 1.0 + 20 * ruin, 6.0),
            OWN: [RISKY] * rows,
        }
    )


def awkward_run(folder):
    settings = {"cost": COST, "compare": [OWN], "tau": 0.1}
    return lowtail.run(awkward_logs(), out=folder, **QUICK | settings).path


def edited(path, change):
    """The run at `path`, with `change` made to its summary."""
    run = RunReader(path)
    summary = run.summary
    change(summary)
    for stage, record in run.records.items():
        run.records[stage] = record.model_copy(update={"summary": summary})
    return run


class Page(HTMLParser):
    """A page's tags, attributes, and the text of each section."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self._parts, self._section = [], [], {}, None
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes += attrs
        if tag in ("header", "section"):
            self._section = dict(attrs)["id"]

    def handle_endtag(self, tag):
        if tag in ("td", "th"):
            self.handle_data(" ")

    def handle_data(self, data):
        if self._section:
            self._parts.setdefault(self._section, []).append(data)

    @property
    def sections(self):
        return list(self._parts)

    def __getitem__(self, section):
        return " ".join("".join(self._parts[section]).split())

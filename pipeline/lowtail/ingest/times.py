"""Dates and timestamps written as text."""

from __future__ import annotations

from itertools import pairwise

import polars as pl

from lowtail.ingest.cells import as_text, blanked, totals
from lowtail.ingest.table import Table

MICROSECONDS_A_DAY = 86_400e6
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y"),
)
_CLOCK_FORMATS = (
    *("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z"),
    *(" %I:%M:%S %p", " %I:%M %p"),
)
_TRIED = 20
"""A format is tried on a share if it reads one of this many of its dates."""

_FIX = "Write dates as 2024-01-31 or 2024-01-31 09:30:00."


def as_times(table: Table, cells: pl.Series, order_only: bool = False) -> pl.Series:
    """Microseconds since 1970. Days and months that could be swapped must not matter."""
    if cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("us")
    text, agree = as_text(cells), table.peers.agree
    spelt, counts = text.drop_nulls().alias("date").value_counts().sort("date")
    dates = spelt.str.replace(r"(\d)T(\d)", "$1 $2").str.replace(r" ?(UTC|Z)$", "+00:00")
    tried = dates.gather_every(1 + len(dates) // _TRIED)
    fitting = {day for day in _DATE_FORMATS if _read(tried, day).count()}
    days = agree(("date formats", cells.name), fitting, _any_fitting)
    readings = [_read(dates, day) for day in days]
    unread = tuple(int(counts.filter(reading.is_null()).sum()) for reading in readings)
    best, *rivals = (readings[i] for i in agree(("dates", cells.name, days), unread, _likeliest))
    problem = f"{{}} is not a date like the others. {_FIX}"
    table.refuse(text.is_in(spelt.filter(best.is_null()).implode()), cells, problem)
    for other in rivals:
        if not (order_only and agree(("order", cells.name), _outline(best, other), _same_order)):
            differ = spelt.filter(other != best).implode()
            table.refuse(text.is_in(differ), cells, f"{{}} may be day or month first. {_FIX}")
    return text.replace_strict(spelt, best, default=None, return_dtype=pl.Int64)


def _read(dates: pl.Series, day: str) -> pl.Series:
    clocks = _CLOCK_FORMATS if "%d" in day else ("",)
    parsed = (dates.str.to_datetime(day + clock, time_unit="us", strict=False) for clock in clocks)
    times = pl.select(pl.coalesce(each.dt.epoch("us") for each in parsed)).to_series()
    return blanked(times, ~dates.str.contains(r"^\d{4}" if day[1] == "Y" else r"\D\d{4}"))


def _any_fitting(shares: list[set[str]]) -> tuple[str, ...]:
    fitting = set().union(*shares)
    return tuple(day for day in _DATE_FORMATS if day in fitting) or _DATE_FORMATS[:1]


def _likeliest(shares: list[tuple[int, ...]]) -> list[int]:
    """The formats that read every date, or else the one that reads most."""
    unread = totals(shares)
    return [i for i, count in enumerate(unread) if not count] or [unread.index(min(unread))]


def _outline(one: pl.Series, other: pl.Series) -> set[tuple[int, int]]:
    """Both readings of each day's first and last time. Within a day, they keep one order."""
    time, shift = pl.col("time"), pl.col("shift")
    days = pl.DataFrame({"time": one, "shift": other - one})
    ends = days.group_by(shift, day=time // MICROSECONDS_A_DAY).agg(a=time.min(), b=time.max())
    return {(end, end + by) for by, _, *both in ends.rows() for end in both}


def _same_order(shares: list[set[tuple[int, int]]]) -> bool:
    pairs = sorted(set().union(*shares))
    return all(a < c and b < d for (a, b), (c, d) in pairwise(pairs))

"""Numbers written with a decimal comma or with grouped digits."""

from __future__ import annotations

from collections.abc import Collection

import polars as pl

from lowtail.ingest.cells import as_text, mostly, sample, totals
from lowtail.ingest.table import Table

_GAPS = " \xa0\u202f'’"
_MARKS = {"point": (".", ","), "comma": (",", ".")}  # the decimal mark, and the grouping mark


def _pattern(style: str) -> str:
    mark, grouping = _MARKS[style]
    whole = rf"\d*|[1-9]\d{{0,2}}([{grouping}{_GAPS}]\d{{3}})+"
    return rf"^[-+−]?({whole})([{mark}]\d+)?([eE][-+]?\d+)?$"


def _doubtful(table: Table) -> str:
    """Numbers such as 1,234, which both styles read."""
    return rf"^[-+−]?[1-9]\d{{0,2}}[{',.' if table.regional else ','}]\d{{3}}$"


def respell_numbers(table: Table, style: str | None, skip: Collection[str]) -> Table:
    """Rewrite numbers such as 1.234,5 plainly. One file has one decimal mark."""
    texts = [table[c] for c in table.columns if table[c].dtype == pl.String and c not in skip]
    texts = [cells for cells in texts if _looks_numeric(table, cells)]
    unusual = rf"\d[,{_GAPS}]\d|{_doubtful(table)}"
    found = any(cells.str.contains(unusual).any() for cells in texts)
    if style != "comma" and not table.peers.anywhere("unusual numbers", found):
        return table
    texts = [as_text(cells) for cells in texts]
    style = style or _decimal_style(table, texts)
    mark, grouping = _MARKS[style]
    respelt = []
    for cells in texts:
        fits = cells.str.contains(_pattern(style))
        other = cells.str.contains(_pattern("point" if style == "comma" else "comma"))
        fix = "Use one decimal mark throughout, and name it with --decimal."
        table.refuse(other & ~fits, cells, f"{{}} is not written with a decimal {style}. {fix}")
        plain = cells.str.replace_all(f"[{grouping}{_GAPS}]", "").str.replace(f"[{mark}]", ".")
        respelt.append(plain.zip_with(fits.fill_null(False), cells))
    table = table.having(table.frame.with_columns(respelt))
    return table.noting(f"{table.name}: numbers were read with a decimal {style}.")


def _looks_numeric(table: Table, cells: pl.Series) -> bool:
    text = as_text(sample(cells)).drop_nulls()
    fits = text.str.contains(_pattern("point")) | text.str.contains(_pattern("comma"))
    return mostly(table, ("numeric", cells.name), fits)


def _decimal_style(table: Table, texts: list[pl.Series]) -> str:
    """The mark that most of the cells which can be read only one way use."""
    votes = {"point": 0, "comma": 0}
    for cells in texts:
        point, comma = (cells.str.contains(_pattern(style)) for style in votes)
        votes["point"] += int((point & ~comma).sum())
        votes["comma"] += int((comma & ~point).sum())
    style = table.peers.agree("decimal mark", tuple(votes.values()), _commoner_mark)
    if style is None:
        for cells in texts:
            table.refuse(
                cells.str.contains(_doubtful(table)),
                cells,
                "the mark in {} may be a decimal mark or may group thousands. "
                "Say which with --decimal comma or --decimal point.",
            )
    return style or "point"


def _commoner_mark(shares: list[tuple[int, ...]]) -> str | None:
    points, commas = totals(shares)
    return "comma" if commas > points else "point" if points else None

"""Which actions each row allows, from lists of labels or from masks."""

from __future__ import annotations

import numpy as np
import polars as pl

from lowtail.core.schema import Schema
from lowtail.core.transitions import Array
from lowtail.ingest.actions import find_actions
from lowtail.ingest.cells import as_text
from lowtail.ingest.encoding import mask_columns
from lowtail.ingest.names import listed
from lowtail.ingest.parts import unpacked
from lowtail.ingest.table import Table

_MARKS = "|;, "


def read_allowed(table: Table, schema: Schema, cells: pl.Series) -> Array:
    """[N, A] bool. An empty cell allows everything, and labels never logged are passed over."""
    lists = _as_lists(table, schema, unpacked(table, cells))
    sizes = lists.list.len().fill_null(0).to_numpy()
    items = lists.filter(pl.Series(sizes > 0)).explode()
    given = lists.is_not_null().to_numpy()
    allowed = np.repeat(~given[:, None], len(schema.combinations), axis=1)
    if _is_mask(table, schema, lists, items) and len(items):
        mask = items.cast(pl.Boolean).fill_null(False).to_numpy().reshape(given.sum(), -1)
        allowed[given] = mask_columns(schema, mask)
    elif len(items):
        actions = find_actions(schema, [items])
        rows = np.repeat(np.arange(len(lists)), sizes)
        allowed[rows[actions >= 0], actions[actions >= 0]] = True
    known = listed(schema.action_names)
    table.refuse(
        allowed.sum(axis=1) == 0, cells, f"{{}} allows none of the logged actions: {known}."
    )
    return allowed


def _as_lists(table: Table, schema: Schema, cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.Array:
        return cells.arr.to_list()
    if cells.dtype == pl.List:
        return cells
    text = as_text(cells)
    marks = [mark for mark in _MARKS if not any(mark in name for name in schema.action_names)]
    used = [mark for mark in marks if text.str.contains(mark, literal=True).any()]
    used = table.peers.agree(("separator", cells.name, *marks), used, _first_mark)
    return text.str.strip_chars("[]").str.split(used[0] if used else "\0")


def _first_mark(shares: list[list[str]]) -> list[str]:
    return [mark for mark in _MARKS if any(mark in used for used in shares)][:1]


def _is_mask(table: Table, schema: Schema, lists: pl.Series, items: pl.Series) -> bool:
    """Whether the lists are flags, one for each action, and not the actions 0 and 1 themselves."""
    if not (items.dtype == pl.Boolean or items.dtype.is_numeric()):
        return False
    binary = items.cast(pl.Float64).is_in([0.0, 1.0]).all()
    own = set(lists.list.len().drop_nulls().unique()), bool(binary)
    if not table.peers.agree(("mask", lists.name), own, _alike_and_binary):
        return False
    flags_are_labels = isinstance(schema.action_labels[0], bool)
    if items.dtype == pl.Boolean and not flags_are_labels:
        return True
    repeats = table.peers.anywhere("repeats", (lists.list.n_unique() < lists.list.len()).any())
    return repeats or "mask" in lists.name.lower() or not {0, 1} & set(schema.action_labels)


def _alike_and_binary(shares: list[tuple[set[int], bool]]) -> bool:
    lengths, binary = zip(*shares, strict=True)
    return len(set().union(*lengths)) <= 1 and all(binary)

"""Action columns as indices: labels, bins and joint actions."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.core.schema import ActionPart, Part, Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.cells import (
    as_booleans,
    as_numbers,
    as_text,
    distinct,
    how_many,
    kind_of,
    narrow,
    narrow_column,
    try_numbers,
)
from lowtail.ingest.features import label_indices
from lowtail.ingest.limits import MAX_ACTIONS
from lowtail.ingest.names import fold, listed, natural
from lowtail.ingest.runs import Run, at_ranks, opened
from lowtail.ingest.table import Table

DISCRETE_INTEGERS = 128
"""Whole numbers are binned when there are more different ones than this."""

DISCRETE_DECIMALS = 40
DEFAULT_BINS = (10, 5, 3)
"""Bins a column, for an action of one, two, and more columns."""

_EMPTY = "{} is no action. Fill it in, or remove the episode; doing nothing needs a label too."


def action_values(table: Table, cells: pl.Series, as_labels: bool) -> pl.Series:
    """A logged action column as integers, floats, booleans or text, with no cell empty."""
    kind = kind_of(table, cells)
    if kind == "number" and cells.dtype == pl.String:
        spelt = as_text(cells.unique()).str.to_lowercase()
        worded = (spelt == "none").any() or (as_labels and try_numbers(spelt)[1].any())
        if table.peers.anywhere(("worded", cells.name), worded):
            kind = "text"
    if kind == "number":
        fix = f"Correct the cell; if these are labels, use --categorical '{cells.name}'."
        numbers = cells if cells.dtype.is_integer() else as_numbers(table, cells, fix)
        values = narrow_column(table, numbers)
    else:
        values = as_booleans(table, as_text(cells))
    table.refuse(values.is_null(), cells, _EMPTY)
    if values.dtype == pl.String and not as_labels:
        _refuse_near_twins(table, values)
    return values


def _refuse_near_twins(table: Table, values: pl.Series) -> None:
    counts = values.alias("label").value_counts().sort("count", "label", descending=True)
    own = Counter(dict(counts.head(MAX_ACTIONS + 1).rows()))
    for usual, odd in table.peers.agree(("twins", values.name), own, _first_twins):
        table.refuse(
            values == odd,
            values,
            f"{{}} looks like another spelling of the action {usual!r}. Spell it one way, or "
            f"keep both with --categorical '{values.name}'.",
        )


def _first_twins(shares: list[Counter[str]]) -> list[tuple[str, str]]:
    counts = sum(shares, Counter[str]())
    return near_twins(sorted(counts, key=lambda label: (counts[label], label), reverse=True))[:1]


def near_twins(labels: Sequence[str]) -> list[tuple[str, str]]:
    """Pairs of labels that differ only in letter case, width or a final full stop."""
    first: dict[str, str] = {}
    pairs = [(first.setdefault(fold(label).rstrip("."), label), label) for label in labels]
    return [(earlier, label) for earlier, label in pairs if earlier != label]


def learn_actions(
    table: Table,
    parts: list[Part],
    values: list[pl.Series],
    categorical: Sequence[str],
    settings: IngestSettings,
) -> tuple[tuple[ActionPart, ...], tuple[tuple[int, ...], ...]]:
    """Each column's labels, and the combinations of them that were logged."""
    binnable = [
        v.dtype.is_numeric() and p.column not in categorical
        for p, v in zip(parts, values, strict=True)
    ]
    if settings.action_edges is not None and sum(binnable) != 1:
        raise InputError(
            f"--action-edges needs exactly one numeric action column, and there are "
            f"{sum(binnable)}. Use --action-bins, or keep the others whole with --categorical."
        )
    bins = settings.action_bins or DEFAULT_BINS[min(len(parts), len(DEFAULT_BINS)) - 1]
    learnt = tuple(
        _binned(table, part, cells, bins, settings.action_edges)
        if numeric and _needs_bins(table, cells, settings)
        else _discrete(table, part, cells)
        for part, cells, numeric in zip(parts, values, binnable, strict=True)
    )
    sizes = [len(part.labels) for part in learnt]
    if len(learnt) == 1:
        _refuse_count(table, parts, sizes[0])
        return learnt, tuple((i,) for i in range(sizes[0]))
    levels = pl.DataFrame([_levels(p, v) for p, v in zip(learnt, values, strict=True)])
    combinations = distinct(table, ("combinations", learnt), levels)
    _refuse_count(table, parts, len(combinations))
    return learnt, tuple(combinations)


def _refuse_count(table: Table, parts: list[Part], count: int) -> None:
    if count > MAX_ACTIONS:
        raise InputError(
            f"{table.name}: {listed(part.name for part in parts)} gives {how_many(count)} "
            f"different actions, and the limit is {MAX_ACTIONS}. Check --action, merge rare "
            "labels, or bin numbers more coarsely with --action-bins."
        )


def _needs_bins(table: Table, values: pl.Series, settings: IngestSettings) -> bool:
    usual = DISCRETE_INTEGERS if values.dtype.is_integer() else DISCRETE_DECIMALS
    most = settings.action_bins or usual
    own = set(values.unique().bottom_k(most + 1))
    many = table.peers.agree(("many", values.name, most), own, partial(_more_than, most))
    return settings.action_edges is not None or many


def _more_than(most: int, shares: list[set[float]]) -> bool:
    return len(set().union(*shares)) > most


def _discrete(table: Table, part: Part, values: pl.Series) -> ActionPart:
    labels = distinct(table, ("actions", part.name), values)
    _refuse_count(table, [part], len(labels))
    labels = sorted(labels, key=natural) if values.dtype == pl.String else labels
    return ActionPart(**part.model_dump(), labels=tuple(labels))


def _binned(
    table: Table, part: Part, cells: pl.Series, bins: int, edges: Sequence[float] | None
) -> ActionPart:
    run = table.peers.run_of(np.sort(cells.to_numpy()))
    topic = "bins", part.name, str(cells.dtype)
    return table.peers.agree(topic, run, partial(_bins, part, bins, edges))


def _bins(part: Part, bins: int, edges: Sequence[float] | None, runs: list[Run]) -> ActionPart:
    """Bins of about equal counts, each labelled by its median logged value."""
    signs = (np.bincount(np.sign(opened(run)).astype(int) + 1, minlength=3) for run in runs)
    negative, zeros, positive = np.sum(list(signs), axis=0).tolist()
    if edges is None:
        count = bins - bool(zeros)
        ranks = np.arange(1, count) * (negative + positive) // count
        edges = at_ranks(runs, ranks + zeros * (ranks >= negative)).tolist()
    binning = ActionPart(
        **part.model_dump(), labels=(), edges=tuple(sorted(set(edges))), zero_apart=bool(zeros)
    )
    sizes = [np.bincount(binning.bins(opened(run)), minlength=len(edges) + 3) for run in runs]
    counts = np.sum(sizes, axis=0)
    middles = (np.cumsum(counts) - counts + counts // 2)[counts > 0]
    return binning.model_copy(update={"labels": tuple(at_ranks(runs, middles).tolist())})


def _levels(part: ActionPart, cells: pl.Series) -> pl.Series:
    """Each cell's place among the part's labels, or -1."""
    if isinstance(part.labels[0], str):
        return label_indices(cells, tuple(map(str, part.labels))).fill_null(-1).alias(part.name)
    exact = cells.dtype.is_integer() and not cells.has_nulls()
    values = (cells if exact else narrow(try_numbers(cells)[0])).to_numpy()
    known, finite = np.array(part.labels), np.isfinite(values)
    if part.edges is not None:
        known, values = part.bins(known), part.bins(values)
    places = np.minimum(np.searchsorted(known, values), len(known) - 1)
    return pl.Series(part.name, np.where(finite & (known[places] == values), places, -1))


def find_actions(schema: Schema, columns: Sequence[pl.Series]) -> Array:
    """The index of each row's action, or -1 where the logs never held it. [N]"""
    parts = schema.action_parts
    if len(parts) == 1:
        return _levels(parts[0], columns[0]).to_numpy()
    if len(columns) == 1:
        columns = _split_joint(columns[0], len(parts))
    levels = pl.DataFrame([_levels(p, cells) for p, cells in zip(parts, columns, strict=True)])
    levels.columns = [str(i) for i in range(len(parts))]
    known = pl.DataFrame(list(schema.combinations), levels.schema, orient="row")
    found = levels.join(
        known.with_row_index("action"), levels.columns, "left", maintain_order="left"
    )
    return found["action"].cast(pl.Int64).fill_null(-1).to_numpy()


def _split_joint(cells: pl.Series, width: int) -> list[pl.Series]:
    """A joint action in one cell: a record, a list, or text such as "low + 2"."""
    if cells.dtype == pl.Struct and len(cells.struct.fields) == width:
        return cells.struct.unnest().get_columns()
    if cells.dtype == pl.Array:
        cells = cells.arr.to_list()
    elif cells.dtype != pl.List:
        cells = cells.cast(pl.String).str.split(" + ")
    return [cells.list.get(i, null_on_oob=True) for i in range(width)]


def require_actions(
    table: Table, schema: Schema, columns: Sequence[pl.Series], needed: Array | None = None
) -> Array:
    """Like `find_actions`, but an unknown action, on a `needed` row, is an error."""
    indices = find_actions(schema, columns)
    unknown = indices < 0 if needed is None else (indices < 0) & needed
    shown = columns[0]
    if len(columns) > 1 and unknown.any():
        texts = [cells.cast(pl.String) for cells in columns]
        shown = pl.select(pl.concat_str(texts, separator=" + ")).to_series()
    known = listed(schema.action_names)
    table.refuse(unknown, shown, f"{{}} is not one of the logged actions: {known}.")
    return indices

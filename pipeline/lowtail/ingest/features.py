"""State columns as numbers: learning each column's encoding, applying it and undoing it."""

from __future__ import annotations

from collections.abc import Sequence

import polars as pl

from lowtail.core.schema import Feature, FeatureKind, Part
from lowtail.core.transitions import UNSEEN, Array
from lowtail.errors import InputError
from lowtail.ingest.cells import (
    as_numbers,
    as_text,
    distinct,
    how_many,
    is_whole,
    kind_of,
    narrow_column,
    try_numbers,
)
from lowtail.ingest.dataset import as_matrix
from lowtail.ingest.limits import MAX_CATEGORIES
from lowtail.ingest.names import natural
from lowtail.ingest.parts import PartReader
from lowtail.ingest.table import Table
from lowtail.ingest.times import MICROSECONDS_A_DAY, as_times

_AMOUNT = r"^([-(]?\p{Sc} ?-?[\d.,]+\)?|\([\d.,]+\)|-?[\d.,]+ ?(\p{Sc}|[%-]|\p{L}{1,3}))$"
_MOST_TIERS = 20  # a few amounts, such as 5% and 10%, serve well as labels


def learn_feature(table: Table, part: Part, cells: list[pl.Series], as_labels: bool) -> Feature:
    """The encoding of a part, from its cells in the state and, if logged, in the next state."""
    found = "text" if as_labels else kind_of(table, cells[0])
    kind: FeatureKind = "time" if found == "time" else "number"
    categories: tuple[str, ...] | None = None
    if found == "flag":
        kind, categories = "flag", ("false", "true")
    elif found == "text":
        own = pl.concat([_spellings(table, each).alias("") for each in cells])
        values = pl.Series(distinct(table, ("categories", part.name), own), dtype=pl.String)
        if not as_labels:
            _refuse_amounts(table, part, cells[0], values)
        kind, categories = "text", _categories(table, part, values)
    elif found == "number":
        whole = all(is_whole(try_numbers(each[:n])[0]) for n in (64, None) for each in cells)
        kind = "integer" if table.peers.everywhere(("integer", part.name), whole) else "number"
    if categories == ():
        kind, categories = "number", None
    return Feature(**part.model_dump(), kind=kind, categories=categories)


def _spellings(table: Table, cells: pl.Series) -> pl.Series:
    values = cells.unique()
    return as_text(
        narrow_column(table, values).cast(pl.String) if cells.dtype.is_numeric() else values
    )


def _refuse_amounts(table: Table, part: Part, cells: pl.Series, values: pl.Series) -> None:
    if len(values) > _MOST_TIERS and 2 * values.str.contains(_AMOUNT).sum() > len(values):
        table.refuse(
            as_text(cells).str.contains(_AMOUNT),
            cells,
            "{} looks like a number with a unit or other marks. Write plain numbers or, if "
            f"these are labels, use --categorical '{part.column}'.",
        )


def _categories(table: Table, part: Part, values: pl.Series) -> tuple[str, ...]:
    if len(values) > MAX_CATEGORIES:
        raise InputError(
            f"{table.name}: column '{part.name}' has {how_many(len(values))} different texts, such "
            f"as {values.min()!r}, and the limit for a state column is {MAX_CATEGORIES:,}. If it "
            f"is an id, give it a role (--episode, --group) or add --ignore '{part.column}'. "
            "If it holds numbers, write them without units or leading zeros."
        )
    return tuple(sorted(values, key=natural))


def encode_feature(table: Table, feature: Feature, cells: pl.Series) -> pl.Series:
    """Floats: a number as it is, a category as its index or UNSEEN, and empty where missing."""
    if cells.dtype.is_nested():
        table.refuse(cells.is_not_null(), cells, "{} should be a single value, as in the logs.")
        return try_numbers(cells)[0]
    if feature.kind == "time":
        days = cells if cells.dtype.is_numeric() else as_times(table, cells) / MICROSECONDS_A_DAY
        return as_numbers(table, days)
    if feature.kind == "flag":
        numbers, odd = try_numbers(cells, table)
        odd = (odd | ((numbers != 0) & (numbers != 1))).fill_null(False)
        return numbers.cast(pl.Float64).scatter(odd.arg_true(), UNSEEN)
    if feature.categories is not None:
        return label_indices(cells, feature.categories).cast(pl.Float64)
    fix = f"Correct or empty the cell; if these are labels, use --categorical '{feature.column}'."
    return as_numbers(table, cells, fix)


def label_indices(cells: pl.Series, labels: tuple[str, ...]) -> pl.Series:
    """Each cell's place in `labels`, or -1. A number or a flag finds its label however spelt."""
    by_text = {label: i for i, label in enumerate(labels)}
    if len(cells) == 1 and cells.dtype == pl.String and cells[0] in by_text:  # a live decision
        return pl.Series(cells.name, [by_text[cells[0]]])
    text = as_text(cells)
    distinct = text.unique().drop_nulls()
    by_value: dict[float | None, int] = {}
    if cells.dtype != pl.String:
        for i, value in enumerate(try_numbers(pl.Series(labels))[0]):
            by_value[value] = -1 if value is None or value in by_value else i
    pairs = zip(distinct, try_numbers(distinct)[0], strict=True)
    places = pl.Series([by_text.get(t, by_value.get(v, -1)) for t, v in pairs], dtype=pl.Int64)
    return text.replace_strict(distinct, places, default=None, return_dtype=pl.Int64)


def labelled(feature: Feature, codes: pl.Series) -> pl.Series:
    """Encoded cells with their categories' names. An unseen category becomes empty."""
    if feature.categories is None:
        return codes
    flag = feature.kind == "flag"
    labels = pl.Series([False, True]) if flag else pl.Series(feature.categories)
    labels = labels if flag else labels.cast(pl.Enum(feature.categories))
    return labels.gather(codes.cast(pl.UInt32, strict=False)).alias(codes.name)


def decode_feature(feature: Feature, codes: pl.Series) -> pl.Series:
    """Encoded cells as the user's raw values."""
    cells = labelled(feature, codes.fill_nan(None))
    if feature.kind == "text":
        return cells.cast(pl.String)
    if feature.kind == "time":
        return (cells * MICROSECONDS_A_DAY).round().cast(pl.Int64).cast(pl.Datetime("us"))
    return cells.cast(pl.Int64) if feature.kind == "integer" and is_whole(cells) else cells


def encode_table(table: Table, features: Sequence[Feature]) -> Array:
    """[n, F], from a table that has the features' columns."""
    if absent := [f.name for f in features if f.lag and not table.find(f.name)]:
        raise InputError(
            f"This policy also looks at earlier steps, and {table.name} lack '{absent[0]}'. Add "
            "those columns, pass whole episodes to `lowtail act`, or use a live episode."
        )
    reader = PartReader(table)
    return as_matrix([encode_feature(table, f, reader.read(f)) for f in features])

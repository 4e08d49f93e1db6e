"""Single values out of columns of lists and records."""

from __future__ import annotations

import json
from collections import Counter
from typing import Any

import polars as pl

from lowtail.core.schema import Part
from lowtail.errors import InputError
from lowtail.ingest.cells import as_text, distinct, how_many, mostly, sample
from lowtail.ingest.limits import MAX_CATEGORIES, MAX_FEATURES
from lowtail.ingest.names import natural
from lowtail.ingest.table import Table

_LZ4_IN_BASE64 = "BCJNG"


def unpacked(table: Table, cells: pl.Series) -> pl.Series:
    """Lists and records in one form, whether typed as such or written as text."""
    if cells.dtype in (pl.Binary, pl.Object) or (
        cells.dtype == pl.String and cells[:5].str.starts_with(_LZ4_IN_BASE64).any()
    ):
        raise InputError(
            f"{table.name}: column '{cells.name}' holds packed objects, which are pickles and are "
            "never loaded. Export plain values; in RLlib, set output_compress_columns=[]."
        )
    if cells.dtype == pl.String:
        cells = _from_text(table, cells)
    if cells.dtype == pl.Map:
        cells = cells.map.entries()
    if cells.dtype == pl.List and _is_key_value(cells.dtype):
        records = [
            pairs and {str(p["key"]): p["value"] for p in pairs} for pairs in cells.to_list()
        ]
        cells = _from_values(table, cells.name, [record or None for record in records])
    return cells


def _is_key_value(dtype: Any) -> bool:
    return [field.name for field in getattr(dtype.inner, "fields", ())] == ["key", "value"]


def _from_text(table: Table, cells: pl.Series) -> pl.Series:
    some = as_text(sample(cells)).drop_nulls()
    bracketed = some.str.contains(r"(?s)^(\[.*\]|\{.*\})$")
    if not table.peers.agree(("bracketed", cells.name), set(bracketed.unique()), _all_true):
        return cells
    text = as_text(cells)
    spelt = text.unique(maintain_order=True).drop_nulls()
    values = [_parsed(each) for each in spelt]
    failed = pl.Series([value is None for value in values], dtype=pl.Boolean)
    unread = text.is_in(spelt.filter(failed).implode())
    if mostly(table, ("labels", cells.name), unread.drop_nulls()):  # such as [18-25]
        return cells
    problem = '{} is not a list or record like the others. Write it as [1, 2] or {"a": 1}.'
    table.refuse(unread, cells, problem)
    rows = text.replace_strict(spelt, range(len(spelt)), default=None, return_dtype=pl.UInt32)
    return _from_values(table, cells.name, values or [None]).gather(rows)


def _all_true(shares: list[set[bool]]) -> bool:
    return set().union(*shares) == {True}


def _parsed(text: str) -> object:
    """JSON, or a list as Python or NumPy prints it; None if it is neither."""
    spaced = f"[{','.join(text[1:-1].split())}]".replace(".,", ",").replace(".]", "]")
    for spelling in (text, text.replace("'", '"'), spaced):
        try:
            return json.loads(spelling.replace("nan", "NaN") if '"' not in spelling else spelling)
        except ValueError:
            continue
    return None


def _from_values(table: Table, name: str, values: list[object]) -> pl.Series:
    records = [{name: value} for value in values]
    try:
        own = pl.from_dicts(records, infer_schema_length=None, strict=False)
        if dtype := table.peers.agree(("shape", name), own.dtypes[0], _common_type):
            frames = [pl.DataFrame(schema={name: dtype}), own]
            return pl.concat(frames, how="vertical_relaxed").to_series()
    except pl.exceptions.PolarsError:
        pass
    raise InputError(
        f"{table.name}: the cells of column '{name}' are lists or records of different "
        "shapes. Give them all one shape, or leave the column out with --ignore."
    )


def _common_type(dtypes: list[pl.DataType]) -> pl.DataType | None:
    try:
        return pl.concat(
            [pl.DataFrame(schema={"": d}) for d in dtypes], how="vertical_relaxed"
        ).dtypes[0]
    except pl.exceptions.PolarsError:
        return None


def find_parts(table: Table, column: str) -> list[Part]:
    """A list of fixed length gives a part for each place, and any other a part for each item."""
    if parts := _parts(table, unpacked(table, table[column]), Part(name=column, column=column)):
        return parts
    raise InputError(
        f"{table.name}: every list or record in column '{column}' is empty. "
        "Fill it in, or leave it out with --ignore."
    )


def _parts(table: Table, cells: pl.Series, part: Part) -> list[Part]:
    if cells.dtype == pl.Struct:
        keys: list[int] | list[str] = sorted(cells.struct.fields, key=natural)
    elif cells.dtype in (pl.List, pl.Array):
        width = _width(table, cells.alias(part.name))
        if width is None:
            return _members(table, cells, part)
        keys = list(range(width))
    else:
        return [part]
    found = []
    for key in keys:
        name = f"{part.name}[{key}]" if isinstance(key, int) else f"{part.name}.{key}"
        inner = Part(name=name, column=part.column, path=(*part.path, key))
        nested = isinstance(key, str) or cells.dtype.inner.is_nested()  # type: ignore[attr-defined]
        found += _parts(table, _inside(cells, key), inner) if nested else [inner]
        refuse_width(table, len(found))
    return found


def refuse_width(table: Table, features: int) -> None:
    if features > MAX_FEATURES:
        raise InputError(
            f"{table.name}: the state has more than {MAX_FEATURES:,} features, which is the limit. "
            "Choose fewer columns with --state or --ignore, or a shorter --history."
        )


def lengths(cells: pl.Series) -> pl.Series:
    return cells.arr.len() if cells.dtype == pl.Array else cells.list.len()


def _width(table: Table, cells: pl.Series) -> int | None:
    """The length of a column of vectors; None for a column of sets."""
    sizes, inner = lengths(cells), cells.dtype.inner  # type: ignore[attr-defined]
    if inner == pl.String:
        return None
    seen = Counter(dict(sizes.drop_nulls().alias("size").value_counts().rows()))
    usual = table.peers.agree(("width", cells.name), (seen, inner.is_integer()), _usual_length)
    if usual is None:
        return None
    problem = f"{{}} is not of length {usual} like the others. Pad it, or correct it."
    table.refuse(sizes != usual, cells, problem)
    return usual


def _usual_length(shares: list[tuple[Counter[int], bool]]) -> int | None:
    seen, integers = sum((seen for seen, _ in shares), Counter[int]()), shares[0][1]
    count, usual = max(((count, size) for size, count in seen.items()), default=(0, None))
    return None if integers and count < 0.9 * seen.total() else usual


def _members(table: Table, cells: pl.Series, part: Part) -> list[Part]:
    items = distinct(table, ("members", part.name), cells.explode().cast(pl.String))
    if len(items) > MAX_CATEGORIES:
        raise InputError(
            f"{table.name}: the lists in '{part.name}' hold {how_many(len(items))} different "
            f"items, and the limit is {MAX_CATEGORIES:,}. Leave the column out with --ignore."
        )
    return [
        part.model_copy(update={"name": f"{part.name} has {item}", "member": item})
        for item in sorted(items, key=natural)
    ]


def _inside(cells: pl.Series, key: int | str) -> pl.Series:
    if isinstance(key, int):
        return (cells.arr if cells.dtype == pl.Array else cells.list).get(key, null_on_oob=True)
    if key in cells.struct.fields:
        return cells.struct.field(key)
    return pl.repeat(None, len(cells), eager=True)


class PartReader:
    """Reads parts from one table, unpacking each column once."""

    def __init__(self, table: Table) -> None:
        self.table = table
        self._unpacked: dict[str, pl.Series] = {}

    def read(self, part: Part, column: str | None = None) -> pl.Series:
        """The part's cells, from a column of its own name or else from `column` or its own."""
        table = self.table
        if column is None and (own := table.find(part.name)):
            return table[own]
        column = column or table.require(part.column, "the policy")
        if not part.path and part.member is None:
            return table[column]
        if column not in self._unpacked:
            self._unpacked[column] = unpacked(table, table[column])
        cells = self._unpacked[column]
        for key in part.path:
            if self._is_empty(cells, pl.Struct if isinstance(key, str) else pl.List):
                return pl.Series(part.name, [None] * len(cells))
            if isinstance(key, int):
                table.refuse(lengths(cells) <= key, cells, f"{{}} is too short for {part.name}.")
            cells = _inside(cells, key)
        if part.member is not None and not self._is_empty(cells, pl.List):
            cells = cells.cast(pl.List(pl.String)).list.contains(part.member)
        return cells.alias(column + part.name.removeprefix(part.column))

    def _is_empty(self, cells: pl.Series, expected: type[pl.DataType]) -> bool:
        """Whether a column that should hold lists or records holds nothing at all."""
        if cells.dtype == expected or (expected is pl.List and cells.dtype == pl.Array):
            return False
        noun = "list" if expected is pl.List else "record"
        filled = (as_text(cells) if cells.dtype == pl.String else cells).is_not_null()
        self.table.refuse(filled, cells, f"{{}} should be a {noun}, as in the logs.")
        return True

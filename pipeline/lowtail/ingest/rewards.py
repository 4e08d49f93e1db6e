"""The reward or cost of each row, from a column or from a SQL expression."""

from __future__ import annotations

import polars as pl

from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.cells import as_booleans, as_numbers, as_text, kind_of
from lowtail.ingest.roles import Roles
from lowtail.ingest.table import Table


def read_rewards(table: Table, roles: Roles, needed: Array | None = None) -> pl.Series:
    """Float64 in the user's sign. Every row must have one, or every row that is `needed`."""
    text = roles.reward or ""
    cells = table[text] if roles.reward_inputs == (text,) else _evaluate(table, text, roles.sense)
    values = as_numbers(table, cells).cast(pl.Float64)
    empty = values.is_null().to_numpy()
    table.refuse(
        empty if needed is None else empty & needed,
        cells,
        f"{{}} gives no {roles.sense}, and none is ever imputed. Fill it in or remove the episode.",
    )
    return values


def _evaluate(table: Table, text: str, sense: str) -> pl.Series:
    expression = pl.sql_expr(text)
    names = dict.fromkeys(expression.meta.root_names())
    inputs = [_typed(table, table[table.require(name, f"--{sense}")]).alias(name) for name in names]
    frame = table.keep(()).frame.hstack(inputs)
    try:
        values = frame.with_columns(expression.alias("lowtail:reward"))["lowtail:reward"]
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"--{sense} {text!r} cannot be computed on {table.name}: {str(error).splitlines()[0]}. "
            "Use columns of numbers, and CASE WHEN for text."
        ) from error
    if table.peers.count > 1 and not expression.meta.is_row_separable(schema=frame.schema):
        raise InputError(
            f"--{sense} {text!r} uses other rows, as an average or a window does, and {table.name} "
            f"is too large to be read in one piece. Add the {sense} to the logs as a column."
        )
    return values.alias(text)


def _typed(table: Table, cells: pl.Series) -> pl.Series:
    """An input with the type that it would have in any format."""
    if cells.dtype.is_nested():
        return cells
    if kind_of(table, cells) == "number":
        return as_numbers(table, cells).cast(pl.Float64)
    return as_booleans(table, as_text(cells))

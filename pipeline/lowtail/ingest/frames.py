"""Tables in memory as polars frames."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import polars as pl

from lowtail.ingest import arrays, sheets


def as_frame(source: Any) -> pl.DataFrame:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return source.lazy().collect()
    if hasattr(source, "reset_index"):
        return _from_pandas(source)
    if isinstance(source, Mapping):
        return pl.DataFrame([_column(str(name), values) for name, values in source.items()])
    if isinstance(source, list | tuple) and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        return as_frame({name: [row.get(name) for row in source] for name in names})
    if hasattr(source, "__arrow_c_stream__"):
        return pl.DataFrame(source)
    raise TypeError("it is not a table")


def _column(name: str, values: Any) -> pl.Series:
    if hasattr(values, "ndim") and values.dtype != object:
        return arrays.series_of(name, values)
    cells = [cell.tolist() if hasattr(cell, "tolist") else cell for cell in values]
    return pl.Series(name, [None if cell != cell else cell for cell in cells], strict=False)


def _from_pandas(frame: Any) -> pl.DataFrame:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    names = sheets.column_names([str(name) for name in frame.columns], "the table")
    return pl.DataFrame(
        [
            _column(name, cells.where(cells.notna(), None))
            if cells.dtype == object
            else pl.Series(name, cells)
            for name, (_, cells) in zip(names, frame.items(), strict=True)
        ]
    )

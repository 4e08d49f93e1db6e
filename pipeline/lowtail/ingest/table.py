"""A frame of the user's rows that remembers where each row came from."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import cached_property

import numpy as np
import polars as pl

from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.names import bare, fold, listed
from lowtail.ingest.peers import Fault, Peers

FILE, ROW, PLACE = "lowtail:file", "lowtail:row", "lowtail:place"


@dataclass(frozen=True)
class Table:
    """`frame` has the user's columns, FILE (an index into `files`) and ROW (the row's number).

    It may be one share of the logs. `peers` gives the facts that depend on all of them.
    """

    frame: pl.DataFrame
    name: str
    files: tuple[str, ...]
    blank_rows: int = 0
    notes: tuple[str, ...] = ()
    regional: bool = False  # saved in a way that leaves open whether 1.234 has a decimal point
    sorted_by: tuple[str, ...] = (FILE, ROW)  # which of two shares' rows comes first
    peers: Peers = field(default_factory=Peers)

    @classmethod
    def of(cls, frame: pl.DataFrame, name: str, rows: int | Array = 1) -> Table:
        """`rows` is the number of the first row, or of every row, as the user would count."""
        if isinstance(rows, int):
            rows = np.arange(rows, rows + frame.height, dtype=np.uint32)
        files = pl.Series(FILE, np.zeros(frame.height, np.uint32))
        return cls(frame.hstack([files, pl.Series(ROW, rows, pl.UInt32)]), name, (name,))

    def __len__(self) -> int:
        return self.frame.height

    def __getitem__(self, column: str) -> pl.Series:
        return self.frame.get_column(column)

    @cached_property
    def columns(self) -> list[str]:
        return [column for column in self.frame.columns if column not in (FILE, ROW, PLACE)]

    def having(self, frame: pl.DataFrame) -> Table:
        return replace(self, frame=frame)

    def noting(self, note: str) -> Table:
        return replace(self, notes=(*self.notes, note))

    def keep(self, columns: Iterable[str]) -> Table:
        return self.having(pl.DataFrame([self[c] for c in dict.fromkeys([*columns, FILE, ROW])]))

    def where(self, index: int) -> str:
        return f"{self.files[self[FILE][index]]}, row {self[ROW][index]}"

    def rank(self, index: int) -> tuple[object, ...]:
        return tuple(self[column].to_physical()[index] for column in self.sorted_by)

    def refuse(self, bad: pl.Series | Array, cells: pl.Series, problem: str) -> None:
        """Raise on the first of `cells` that is `bad`. In `problem`, {} stands for its value."""
        self.peers.checks += 1
        if not bad.any():
            return
        rows = pl.Series(bad).arg_true()
        value = cells.slice(rows[0], 1).to_list()[0]
        shown = "an empty cell" if value in (None, "") else repr(str(value)[:60])
        place = f"{self.where(rows[0])}, column '{cells.name}'"
        text, kind = f": {problem.replace('{}', shown, 1)}", (cells.name, problem)
        raise self.peers.fail(Fault(place, text, kind, self.rank(rows[0]), len(rows)))

    @cached_property
    def _spellings(self) -> dict[str, str]:
        """Each column under its bare, folded and exact names. The closer spelling wins."""
        return {spell(c): c for spell in (bare, fold, str) for c in reversed(self.columns)}

    def find(self, name: str) -> str | None:
        """The column that `name` means, whatever its letter case and spacing."""
        known = self._spellings
        return known.get(name) or known.get(fold(name)) or known.get(bare(name))

    def require(self, name: str, purpose: str) -> str:
        if column := self.find(name):
            return column
        close = get_close_matches(name, self.columns, 1)
        hint = f" Did you mean '{close[0]}'?" if close else ""
        raise InputError(
            f"{self.name} has no column '{name}' for {purpose}.{hint} "
            f"Its columns are: {listed(self.columns, 60)}."
        )

    def match(self, patterns: Iterable[str], purpose: str) -> tuple[str, ...]:
        """The columns that names or globs select, in the order given."""
        found: list[str] = []
        for pattern in patterns:
            globbed = [] if self.find(pattern) else self._glob(fold(pattern))
            found += globbed or [self.require(pattern, purpose)]
        return tuple(dict.fromkeys(found))

    def _glob(self, pattern: str) -> list[str]:
        return [column for column in self.columns if fnmatchcase(fold(column), pattern)]

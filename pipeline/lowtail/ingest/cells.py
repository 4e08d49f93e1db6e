"""What the cells of a column hold: numbers, flags, times or text."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl

from lowtail.errors import InputError
from lowtail.ingest.limits import MAX_COUNTED
from lowtail.ingest.table import Table

SPACES = " \t\r\n\0\xa0\u200b\u202f\u3000\ufeff"
MISSING = ["", "na", "n/a", "null", "nan", "#n/a", "<na>", "nat", "\\n"]
MISSING_NUMBER = ["none", "nil", "-", "--", "?", "."]  # in a text column these may be labels
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
FORMULA_ERRORS = {
    **{"Div0": "#DIV/0!", "Name": "#NAME?", "Null": "#NULL!", "Num": "#NUM!", "Ref": "#REF!"},
    **{"Value": "#VALUE!", "Spill": "#SPILL!", "Calc": "#CALC!", "Other": "#ERROR!"},
}
"""What a spreadsheet shows for each kind of failed formula."""

SAMPLE = 1000

Kind = Literal["number", "flag", "time", "text"]

_WHOLE = r"^(0|-?[1-9][0-9]{0,17})(\.0)?$"
_DAY = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/]\d{1,2}[-/]\d|\d{4}-(0[1-9]|1[0-2])$"
_DATE = rf"^({_DAY}|\d\d?[ -][A-Za-z]{{3,9}}[ -]\d{{2,4}}|[A-Za-z]{{3,9}} \d\d?, \d{{4}})(\b|T)"


def sample(cells: pl.Series) -> pl.Series:
    """Up to about SAMPLE filled cells, from all over the column."""
    filled = cells.drop_nulls()
    return filled.gather_every(max(1, len(filled) // SAMPLE))


def narrow(numbers: pl.Series) -> pl.Series:
    """Whole numbers as Int64 and the others as Float64, however the file typed them."""
    if numbers.dtype.is_integer():
        small = numbers.cast(pl.Int64, strict=False)
        return small if small.null_count() == numbers.null_count() else numbers
    if numbers.dtype == pl.Float32:  # by its shortest spelling, so that 9.99 stays 9.99
        numbers = numbers.cast(pl.String)
    numbers = numbers.cast(pl.Float64).fill_nan(None)
    return numbers.cast(pl.Int64) if is_whole(numbers) else numbers


def narrow_column(table: Table, numbers: pl.Series) -> pl.Series:
    """Like `narrow`, with one type for every share of the column."""
    narrowed = narrow(numbers)
    if table.peers.everywhere(("whole", numbers.name), narrowed.dtype == pl.Int64):
        return narrowed
    return numbers if numbers.dtype.is_integer() else narrowed.cast(pl.Float64)


def distinct(table: Table, topic: Hashable, values: pl.Series | pl.DataFrame) -> list[Any]:
    """The different values or rows of all the shares, sorted. At most one past MAX_COUNTED."""
    rows = pl.DataFrame(values).unique().drop_nulls()
    rows = rows.bottom_k(MAX_COUNTED + 1, by=pl.all())
    own = rows.to_series() if isinstance(values, pl.Series) else rows.rows()
    return table.peers.agree((topic, str(rows.schema)), frozenset(own), _lowest)


def _lowest(shares: list[frozenset[Any]]) -> list[Any]:
    return sorted(frozenset().union(*shares))[: MAX_COUNTED + 1]


def how_many(count: int) -> str:
    """The length of what `distinct` gave, for a message."""
    return f"over {MAX_COUNTED:,}" if count > MAX_COUNTED else f"{count:,}"


def totals(shares: Iterable[tuple[int, ...]]) -> list[int]:
    return [sum(counts) for counts in zip(*shares, strict=True)]


def mostly(table: Table, topic: Hashable, flags: pl.Series) -> bool:
    """Whether more than half of the `flags` of all the shares are set."""
    return table.peers.agree(topic, (int(flags.sum()), len(flags)), _majority)


def _majority(shares: list[tuple[int, int]]) -> bool:
    votes, voters = totals(shares)
    return 2 * votes > voters


def is_whole(numbers: pl.Series) -> bool:
    if any(value % 1 for value in numbers[:16].to_list() if value):
        return False
    return ((numbers == numbers.floor()) & (numbers.abs() < 2**53)).all()


def as_text(cells: pl.Series) -> pl.Series:
    """Trimmed text in one Unicode form, with markers such as NA emptied."""
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise InputError(f"Column '{cells.name}' should hold one number or text on each row.")
    text = (narrow(cells) if cells.dtype.is_numeric() else cells).cast(pl.String)
    spellings = text.unique().drop_nulls()
    clean = spellings.str.strip_chars(SPACES).str.normalize("NFC")
    clean = clean.str.replace_all("[\xa0\u202f]", " ")  # no-break spaces
    clean = blanked(clean, clean.str.to_lowercase().is_in(MISSING))
    changed = clean.ne_missing(spellings)
    if not changed.any():
        return text
    return text.replace(spellings.filter(changed), clean.filter(changed))


def blanked(cells: pl.Series, mask: pl.Series) -> pl.Series:
    """`cells`, emptied where `mask` holds."""
    return pl.select(pl.when(~mask).then(cells)).to_series().alias(cells.name)


def try_numbers(cells: pl.Series, table: Table | None = None) -> tuple[pl.Series, pl.Series]:
    """The cells as floats, empty where missing, and which cells are something else.

    Give the `table` where the cells are one share of its column.
    """
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        numbers = cells if cells.dtype == pl.Float32 else cells.cast(pl.Float64)
        return _without_nan(numbers), pl.Series(np.zeros(len(cells), bool))
    if cells.dtype == pl.Duration:
        return try_numbers(cells.dt.total_microseconds() / 1e6)
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        return pl.Series(cells.name, [None] * len(cells), pl.Float64), cells.is_not_null()
    text = cells.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    odd = numbers.is_null() & text.is_not_null()
    binary = numbers.is_in([0.0, 1.0]).all()
    binary = binary if table is None else table.peers.everywhere(("binary", cells.name), binary)
    if odd.any():
        rows = odd.arg_true()
        rest = as_text(text.gather(rows)).str.normalize("NFKC").str.to_lowercase()
        rest = rest.str.replace("^[−–]", "-")
        if binary:  # among other numbers, a stray "n" is no zero
            rest = rest.replace(list(FLAGS), [str(value) for value in FLAGS.values()])
        second = rest.cast(pl.Float64, strict=False)
        numbers = numbers.scatter(rows, second)
        odd = odd.scatter(rows, second.is_null() & ~rest.is_in(MISSING_NUMBER).fill_null(True))
    return _without_nan(numbers), odd


def _without_nan(numbers: pl.Series) -> pl.Series:
    return numbers.fill_nan(None) if numbers.is_nan().any() else numbers


def as_numbers(table: Table, cells: pl.Series, fix: str = "Correct the cell.") -> pl.Series:
    """Finite floats, empty where missing."""
    numbers, odd = try_numbers(cells, table)
    table.refuse(odd, cells, f"{{}} is not a number. {fix}")
    table.refuse(numbers.is_infinite(), cells, "{} is infinite. Correct the cell.")
    return numbers


def refuse_formula_errors(table: Table, columns: Iterable[str]) -> None:
    """Among labels, a failed formula would pass for one more label."""
    problem = "{} is a formula's error. Correct it or, in a state column, empty the cell."
    for cells in (table[column] for column in columns):
        if cells.dtype == pl.String:
            table.refuse(cells.is_in(list(FORMULA_ERRORS.values())), cells, problem)


def as_flags(table: Table, cells: pl.Series) -> pl.Series:
    """True or false; an empty cell is false."""
    if cells.dtype == pl.Boolean:
        return cells.fill_null(False)
    numbers, odd = try_numbers(cells, table)
    odd = odd | ((numbers != 0) & (numbers != 1))
    table.refuse(odd, cells, "{} is not a flag. Write true or false, yes or no, or 1 or 0.")
    return (numbers == 1).fill_null(False)


def as_booleans(table: Table, text: pl.Series) -> pl.Series:
    """Text that is all true or false as the booleans that it was; other text as it is."""
    spelt = text.unique().str.to_lowercase().is_in(["true", "false"]).all()
    if table.peers.everywhere(("booleans", text.name), spelt):
        return text.str.to_lowercase() == "true"
    return text


def kind_of(table: Table, cells: pl.Series) -> Kind:
    """What most of a column of single values holds."""
    if cells.dtype == pl.Boolean:
        return "flag"
    if cells.dtype.is_numeric() or cells.dtype in (pl.Null, pl.Duration):
        return "number"
    if cells.dtype in (pl.Date, pl.Datetime):
        return "time"
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        return "text"
    text = as_text(sample(cells)).drop_nulls()
    if text.is_empty() or text.str.to_lowercase().is_in([*FLAGS, *MISSING_NUMBER]).all():
        text = as_text(cells.unique()).drop_nulls()  # a rare value decides these kinds
    lower = text.str.to_lowercase()
    plain = lower.is_in([*FLAGS, *MISSING_NUMBER])
    text = text.filter(~plain)
    dates, codes = (int(text.str.contains(form).sum()) for form in (_DATE, r"^0\d+$"))
    counts = len(text), dates, codes, int(try_numbers(text)[1].sum())
    look = _Look(frozenset(lower.filter(plain).unique()), counts)
    return table.peers.agree(("kind", cells.name), look, _kind)


class _Look(NamedTuple):
    marks: frozenset[str]  # spellings of a flag or of a missing number
    counts: tuple[int, ...]  # of the other cells; and of those, the dates, codes and non-numbers


def _kind(looks: list[_Look]) -> Kind:
    marks = frozenset[str]().union(*(look.marks for look in looks))
    cells, dates, codes, odd = totals(look.counts for look in looks)
    if not cells:
        if marks and marks <= set(FLAGS) and (len(marks) > 1 or len(min(marks)) > 1):
            return "flag"
        return "text" if marks else "number"
    if 2 * dates > cells:
        return "time"
    return "text" if codes or 2 * odd > cells else "number"  # a code is such as 007


def as_ids(table: Table, column: str, role: str) -> pl.Series:
    """Integers where that loses nothing, and otherwise text, so that 007 is not 7."""
    cells = table[column]
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        raise InputError(f"{table.name}: the {role} column '{column}' must hold numbers or text.")
    ids = narrow_column(table, cells) if cells.dtype.is_numeric() else as_text(cells)
    if ids.dtype == pl.String:
        spelt = ids.unique()
        plain = spelt.str.normalize("NFKC")  # full-width digits are digits
        if table.peers.everywhere(("counts", column), plain.str.contains(_WHOLE).all()):
            plain = plain.str.strip_suffix(".0")
            ids = (ids if plain.equals(spelt) else ids.replace(spelt, plain)).cast(pl.Int64)
    table.refuse(ids.is_null(), cells, f"{{}} names no {role}. Fill it in, or remove the row.")
    return ids

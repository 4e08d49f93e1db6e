"""What the cells of a column hold: numbers, flags, times or text."""

from __future__ import annotations

from typing import Literal

import polars as pl

from lowtail.errors import InputError
from lowtail.ingest.table import Table

SPACES = " \t\r\n\0\xa0\u200b\u202f\u3000\ufeff"
MISSING = ["", "na", "n/a", "null", "nan", "#n/a", "<na>", "nat", "\\n"]
MISSING_NUMBER = ["none", "nil", "-", "--", "?", "."]  # in a text column these may be labels
FLAGS = {"true": 1, "false": 0, "yes": 1, "no": 0, "t": 1, "f": 0, "y": 1, "n": 0}
SAMPLE = 1000

_WHOLE = r"^(0|-?[1-9][0-9]{0,17})(\.0)?$"
_DAY = r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}|\d{4}[-/]\d{1,2}[-/]\d|\d{4}-(0[1-9]|1[0-2])$"
_DATE = rf"^({_DAY}|\d\d?[ -][A-Za-z]{{3,9}}[ -]\d{{2,4}}|[A-Za-z]{{3,9}} \d\d?, \d{{4}})(\b|T)"
_DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y-%m", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"),
    *("%d-%m-%Y", "%m-%d-%Y", "%d %B %Y", "%d-%B-%Y", "%B %d, %Y"),
)
_CLOCK_FORMATS = (
    *("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %H:%M%#z"),
    *(" %I:%M:%S %p", " %I:%M %p"),
)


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


def is_whole(numbers: pl.Series) -> bool:
    return all(
        ((part == part.floor()) & (part.abs() < 2**53)).all() for part in (numbers[:64], numbers)
    )


def as_text(cells: pl.Series) -> pl.Series:
    """Trimmed text in one Unicode form, with markers such as NA emptied."""
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object, pl.Duration):
        raise InputError(f"Column '{cells.name}' should hold one number or text on each row.")
    text = (narrow(cells) if cells.dtype.is_numeric() else cells).cast(pl.String)
    distinct = text.unique().drop_nulls()
    clean = distinct.str.strip_chars(SPACES).str.normalize("NFC")
    clean = blanked(clean, clean.str.to_lowercase().is_in(MISSING))
    changed = clean.ne_missing(distinct)
    return text.replace(distinct.filter(changed), clean.filter(changed)) if changed.any() else text


def blanked(cells: pl.Series, mask: pl.Series) -> pl.Series:
    """`cells`, emptied where `mask` holds."""
    return pl.select(pl.when(~mask).then(cells)).to_series().alias(cells.name)


def try_numbers(cells: pl.Series) -> tuple[pl.Series, pl.Series]:
    """The cells as floats, empty where missing, and which cells are something else."""
    if cells.dtype.is_numeric() or cells.dtype in (pl.Boolean, pl.Null):
        numbers = cells if cells.dtype == pl.Float32 else cells.cast(pl.Float64)
        return _without_nan(numbers), pl.repeat(False, len(cells), eager=True)
    if cells.dtype == pl.Duration:
        return try_numbers(cells.dt.total_microseconds() / 1e6)
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        return pl.Series(cells.name, [None] * len(cells), pl.Float64), cells.is_not_null()
    text = cells.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    odd = numbers.is_null() & text.is_not_null()
    if odd.any():
        rows = odd.arg_true()
        rest = as_text(text.gather(rows)).str.normalize("NFKC").str.to_lowercase()
        rest = rest.str.replace("^[−–]", "-")
        if numbers.is_in([0.0, 1.0]).all():  # among other numbers, a stray "n" is no zero
            rest = rest.replace(list(FLAGS), [str(value) for value in FLAGS.values()])
        second = rest.cast(pl.Float64, strict=False)
        numbers = numbers.scatter(rows, second)
        odd = odd.scatter(rows, second.is_null() & ~rest.is_in(MISSING_NUMBER).fill_null(True))
    return _without_nan(numbers), odd


def _without_nan(numbers: pl.Series) -> pl.Series:
    return numbers.fill_nan(None) if numbers.is_nan().any() else numbers


def as_numbers(table: Table, cells: pl.Series, fix: str = "Correct the cell.") -> pl.Series:
    """Finite floats, empty where missing."""
    numbers, odd = try_numbers(cells)
    table.refuse(odd, cells, f"{{}} is not a number. {fix}")
    table.refuse(numbers.is_infinite(), cells, "{} is infinite. Correct the cell.")
    return numbers


def as_flags(table: Table, cells: pl.Series) -> pl.Series:
    """True or false; an empty cell is false."""
    if cells.dtype == pl.Boolean:
        return cells.fill_null(False)
    numbers, odd = try_numbers(cells)
    odd = odd | ((numbers != 0) & (numbers != 1))
    table.refuse(odd, cells, "{} is not a flag. Write true or false, yes or no, or 1 or 0.")
    return (numbers == 1).fill_null(False)


def as_booleans(text: pl.Series) -> pl.Series:
    """Text that is all true or false as the booleans that it was; other text as it is."""
    if text.unique().str.to_lowercase().is_in(["true", "false"]).all():
        return text.str.to_lowercase() == "true"
    return text


def kind_of(cells: pl.Series) -> Literal["number", "flag", "time", "text"]:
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
    spellings = set(text.str.to_lowercase().unique())
    if spellings and spellings <= set(FLAGS) and (len(spellings) > 1 or len(min(spellings)) > 1):
        return "flag"
    text = text.filter(~text.str.to_lowercase().is_in([*FLAGS, *MISSING_NUMBER]))
    if text.is_empty():
        return "text" if spellings else "number"
    if 2 * text.str.contains(_DATE).sum() > len(text):
        return "time"
    if text.str.contains(r"^0\d+$").any():  # codes such as 007
        return "text"
    return "number" if 2 * try_numbers(text)[1].sum() <= len(text) else "text"


def as_times(table: Table, cells: pl.Series, order_only: bool = False) -> pl.Series:
    """Microseconds since 1970. Days and months that could be swapped must not matter."""
    if cells.dtype in (pl.Date, pl.Datetime):
        return cells.dt.epoch("us")
    text = as_text(cells)
    distinct = text.unique(maintain_order=True).drop_nulls()
    if distinct.is_empty():
        return text.cast(pl.Int64)
    readings = _readings(distinct)
    unread = distinct.filter(readings[0].is_null()) if readings else distinct
    fix = "Write dates as 2024-01-31 or 2024-01-31 09:30:00."
    table.refuse(text.is_in(unread.implode()), cells, f"{{}} is not a date like the others. {fix}")
    for other in (reading for reading in readings[1:] if not reading.has_nulls()):
        same_order = order_only and other.rank("dense").equals(readings[0].rank("dense"))
        if not same_order:
            differ = distinct.filter(other != readings[0]).implode()
            table.refuse(text.is_in(differ), cells, f"{{}} may be day or month first. {fix}")
    return text.replace_strict(distinct, readings[0], default=None)


def _readings(dates: pl.Series) -> list[pl.Series]:
    """The dates under each format that reads the first of them, the most complete first."""
    dates = dates.str.replace(r"(\d)T(\d)", "$1 $2").str.replace(r" ?(UTC|Z)$", "+00:00")

    def read(text: pl.Series, form: str) -> pl.Series:
        return text.str.to_datetime(form, time_unit="us", strict=False).dt.epoch("us")

    def any_clock(text: pl.Series, day: str) -> pl.Series:
        clocks = _CLOCK_FORMATS if "%d" in day else ("",)
        times = pl.select(pl.coalesce(read(text, day + clock) for clock in clocks)).to_series()
        return blanked(times, ~text.str.contains(r"^\d{4}" if day[1] == "Y" else r"\D\d{4}"))

    days = [day for day in _DATE_FORMATS if not any_clock(dates[:1], day).has_nulls()]
    return sorted((any_clock(dates, day) for day in days), key=pl.Series.null_count)


def as_ids(table: Table, column: str, role: str) -> pl.Series:
    """Integers where that loses nothing, and otherwise text, so that 007 is not 7."""
    cells = table[column]
    if cells.dtype.is_nested() or cells.dtype in (pl.Binary, pl.Object):
        raise InputError(f"{table.name}: the {role} column '{column}' must hold numbers or text.")
    ids = narrow(cells) if cells.dtype.is_numeric() else as_text(cells)
    if ids.dtype == pl.String:
        distinct = ids.unique()
        plain = distinct.str.normalize("NFKC")  # full-width digits are digits
        if plain.str.contains(_WHOLE).all():
            plain = plain.str.strip_suffix(".0")
            ids = (ids if plain.equals(distinct) else ids.replace(distinct, plain)).cast(pl.Int64)
    table.refuse(ids.is_null(), cells, f"{{}} names no {role}. Fill it in, or remove the row.")
    return ids

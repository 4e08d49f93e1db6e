"""Comparing, ordering and listing the names of columns, files and labels."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable


def fold(name: str) -> str:
    """`name` without the differences that saving or typing it introduces."""
    return unicodedata.normalize("NFKC", name).casefold().strip()


def bare(name: str) -> str:
    """The form in which names are recognised: `Next State`, `next_state` and `NextState` agree."""
    return re.sub(r"[\s_-]", "", fold(name))


def words(name: str) -> set[str]:
    return set(re.findall(r"[^\W\d_]+", fold(name)))


def natural(text: str) -> tuple[list[int | str], str]:
    """A sort key under which `part2` comes before `part10`."""
    pieces = re.split(r"([0-9]{1,30})", text.casefold())
    return [int(piece) if i % 2 else piece for i, piece in enumerate(pieces)], text


def listed(items: Iterable[object], most: int = 20) -> str:
    shown = [str(item) for item in items]
    rest = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(shown[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

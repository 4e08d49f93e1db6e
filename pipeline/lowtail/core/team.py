"""Workers that train one network together."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Team:
    """One worker's place among them. By default it works alone."""

    rank: int = 0
    size: int = 1
    average: Callable[[list[Tensor]], list[Tensor]] = list  # waits for the others' tensors


ALONE = Team()

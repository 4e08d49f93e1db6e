"""Logs in parts, so that memory does not grow with them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Generic, TypeVar

Part = TypeVar("Part", bound=Sized)
Other = TypeVar("Other", bound=Sized)


@dataclass(frozen=True)
class Parts(Generic[Part]):
    """Each part is a random share of the episodes. Only the first stays in memory."""

    first: Part
    count: int = 1
    read: Callable[[int], Part] | None = None

    def __getitem__(self, index: int) -> Part:
        return self.read(index) if index and self.read else self.first

    def __iter__(self) -> Iterator[Part]:
        return map(self.__getitem__, range(self.count))

    @property
    def rows(self) -> int:
        """About how many there are in all."""
        return len(self.first) * self.count

    def map(self, change: Callable[[Part], Other]) -> Parts[Other]:
        return Parts(change(self.first), self.count, lambda index: change(self[index]))

    def for_updates(self, updates: int, batch: int, rank: int = 0, size: int = 1) -> Iterator[Part]:
        """The part to draw each batch from: equal stretches of as many parts as the draws fill.

        Each of `size` workers has parts of its own, if there are enough to go round.
        """
        own = range(rank % self.count, self.count, size)
        used = min(len(own), math.ceil(updates * batch / len(self.first)))
        for index in range(used):
            part = self[own[index]]
            yield from [part if len(part) else self.first] * len(range(index, updates, used))

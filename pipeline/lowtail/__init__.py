"""Offline, risk-sensitive reinforcement learning from a table of past decisions.

The names below load on first use, so that importing the package is instant.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowtail.errors import InputError, LowtailError

if TYPE_CHECKING:
    from lowtail.api import explore as explore
    from lowtail.api import run as run
    from lowtail.api.grid import sweep as sweep
    from lowtail.api.policy import Policy as Policy
    from lowtail.api.policy import load_policy as load_policy

_MODULES = {
    "Policy": "api.policy",
    "explore": "api",
    "load_policy": "api.policy",
    "run": "api",
    "sweep": "api.grid",
}
__all__ = ["InputError", "LowtailError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

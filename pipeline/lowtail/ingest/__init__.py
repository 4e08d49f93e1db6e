"""From the user's files and frames to a dataset of transitions.

The names below load on first use, so that serving a numeric array never imports polars.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lowtail.ingest.digest import source_digest as source_digest
    from lowtail.ingest.logs import ingest_logs as ingest_logs
    from lowtail.ingest.logs import read_later_logs as read_later_logs
    from lowtail.ingest.rows import Rows as Rows
    from lowtail.ingest.rows import read_rows as read_rows
    from lowtail.ingest.settings_file import read_settings_file as read_settings_file
    from lowtail.ingest.template import settings_template as settings_template

_MODULES = {
    "Rows": "rows",
    "ingest_logs": "logs",
    "read_later_logs": "logs",
    "read_rows": "rows",
    "read_settings_file": "settings_file",
    "settings_template": "template",
    "source_digest": "digest",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

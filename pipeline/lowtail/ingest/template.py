"""A commented settings file for a log, filled in as far as its columns can be recognised."""

from __future__ import annotations

import json
import textwrap

from lowtail.config.ingest import IngestSettings
from lowtail.ingest.names import listed
from lowtail.ingest.roles import find_roles
from lowtail.ingest.sources import read_table

_EXAMPLES = {
    **dict.fromkeys(("state", "next_state", "ignore", "categorical", "compare"), ("COLUMN",)),
    "ends": "terminated",
    "horizon": 10,
    "action_bins": 10,
    "action_edges": (10, 20, 50),
    "decimal": "comma",
    "sheet": "Sheet1",
}


def settings_template(source: object, settings: IngestSettings | None = None) -> str:
    """TOML in which the roles that were found are set, and every other setting is a comment."""
    settings = settings or IngestSettings()
    table = read_table(source, settings)
    roles = find_roles(table, settings)
    found = {**roles.singles, "action": roles.action, roles.sense: roles.reward}
    # A state written here would count as the user's choice, and a leak in it would only warn.
    guessed = {"state": roles.state, "next_state": roles.next_state}
    chosen = settings.model_dump(exclude_defaults=True) | {k: v for k, v in found.items() if v}
    lines = _comment(f"Settings for {table.name}. Use them with: lowtail run LOGS --config FILE")
    lines += _comment(f"Its columns are: {listed(table.columns, 200)}.")
    for key, field in IngestSettings.model_fields.items():
        missing = key in ("action", roles.sense) and key not in chosen
        lines += ["", *_comment(f"{field.description}{' NOT FOUND: set this.' * missing}")]
        if key in chosen:
            lines.append(f"{key} = {_toml(chosen[key])}")
        else:
            default = "COLUMN" if field.default is None else field.default
            lines.append(f"# {key} = {_toml(guessed.get(key) or _EXAMPLES.get(key, default))}")
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    printable = "".join(character if character.isprintable() else " " for character in text)
    return textwrap.wrap(printable, 100, initial_indent="# ", subsequent_indent="# ")


def _toml(value: object) -> str:
    """Strings, numbers and lists of them are spelt in TOML as in JSON."""
    return json.dumps(value, ensure_ascii=False)

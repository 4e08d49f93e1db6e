"""Reading a settings file."""

from __future__ import annotations

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from lowtail.errors import InputError


def read_settings_file(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's keys and values, with keys spelt as the settings' fields are."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
        values = tomllib.loads(text)
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rstrip().split("\n")[-1]
        raise InputError(
            f"{path} is not valid TOML: {error}, in {line!r}. Write each setting once, "
            'as key = 0.5 or key = "text", with straight quotes.'
        ) from error
    settings: dict[str, Any] = {}
    for key, value in values.items():
        name = key.strip().lower().replace("-", "_")
        if name in settings:
            raise InputError(f"{path} sets '{name}' twice. Keep one.")
        settings[name] = value
    return settings

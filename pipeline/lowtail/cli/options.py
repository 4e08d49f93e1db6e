"""Command-line options, made from the settings so that each is written once."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from lowtail.config.settings import SECTIONS, Settings

Command = Callable[..., None]
CONFIG = Annotated[Path | None, typer.Option(help="TOML file of settings. Options win over it.")]


def with_settings(*stages: str, also: tuple[str, ...] = ()) -> Callable[[Command], Command]:
    """Give a command the options of `stages`. It receives those that were typed as `settings`."""
    panels = {key: stage for stage in stages for key in SECTIONS[stage].model_fields}
    return with_options(Settings, panels | {key: "other" for key in also if key not in panels})


def with_options(model: type[Settings], panels: dict[str, str]) -> Callable[[Command], Command]:
    """The same, for some fields of `model`, each under the heading that `panels` gives it."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def call(**values: Any) -> None:
            typed = {key: values.pop(key) for key in (*panels, "config")}
            settings = {key: value for key, value in typed.items() if value is not None}
            if settings.keys() & {"phi", "policy", "env", "config"}:
                sys.path.append(str(Path.cwd()))  # where module:function is looked for last
            command(**values, settings=settings)

        signature = inspect.signature(command, eval_str=True)
        own = [each for name, each in signature.parameters.items() if name != "settings"]
        added = [_parameter("config", CONFIG)]
        added += [_parameter(key, _option(model, key, stage)) for key, stage in panels.items()]
        call.__signature__ = signature.replace(parameters=own + added)  # type: ignore[attr-defined]
        call.__annotations__ = {each.name: each.annotation for each in own + added}
        return call

    return decorate


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _option(model: type[Settings], key: str, stage: str) -> Any:
    field = model.model_fields[key]
    shown = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    option = typer.Option(
        f"--{key.replace('_', '-')}",
        help=field.description,
        metavar="VALUE",
        show_default=False if shown in (None, "", {}) else str(shown),
        rich_help_panel=f"{stage.capitalize()} settings",
    )
    return Annotated[str | None, option]

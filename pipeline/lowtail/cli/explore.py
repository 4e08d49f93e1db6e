"""The explore command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from lowtail.cli.commands import Given, app
from lowtail.cli.options import with_options
from lowtail.config.explore import REUSED, ExploreSettings, OnlineSettings

PANELS = dict.fromkeys(ExploreSettings.model_fields, "explore") | dict.fromkeys(REUSED, "other")


@app.command()
@with_options(OnlineSettings, PANELS)
def explore(
    env: Annotated[str, typer.Argument(help="A Gymnasium environment: Id-v0 or module:Id-v0.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder. By default one under runs/.")
    ] = None,
    start: Annotated[
        Path | None, typer.Option("--from", help="A run whose dataset is the starting point.")
    ] = None,
    *,
    settings: Given,
) -> None:
    """Gather, in a simulator, what the logs lack: Rep-UCB, or UCB-driven CVaR learning."""
    from lowtail import api
    from lowtail.cli.display import Display

    sys.path.append(str(Path.cwd()))  # where the module is looked for last
    with Display() as display:
        done = api.explore(env, out, start=start, listener=display, **settings)
    objective = done.summary["objective"]
    command = ["lowtail", "run", str(done.logs), "--out", f"{done.path}-run"]
    command += ["--tau", f"{objective['tau']:g}"]
    if objective["gamma"] < 1:
        command += [
            "--gamma",
            str(objective["gamma"]),
            "--horizon",
            str(objective["horizon"] or "inf"),
        ]
    print(f"\nPolicy: lowtail.load_policy({str(done.path)!r})\nNext:   {shlex.join(command)}")

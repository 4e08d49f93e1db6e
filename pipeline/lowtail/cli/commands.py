"""The commands."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from lowtail.cli.options import with_settings
from lowtail.config.settings import SECTIONS
from lowtail.errors import InputError

app = typer.Typer(
    help="Learn a policy with better worst outcomes from a table of past decisions.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

Logs = Annotated[str, typer.Argument(help="A file, folder or glob of logged decisions.")]
Run = Annotated[Path, typer.Argument(help="A run folder.")]
Out = Annotated[Path | None, typer.Option(help="The run folder. By default one under runs/.")]
Given = dict[str, Any]


def _perform(name: str, *arguments: object, settings: Given) -> None:
    """Make the Python call of the same name, and show how it goes."""
    from lowtail import api
    from lowtail.cli.display import Display

    with Display() as display:
        result = getattr(api, name)(*arguments, listener=display, **settings)
    display.conclude(result)


@app.command()
@with_settings(*SECTIONS, also=("engine",))
def run(logs: Logs, out: Out = None, *, settings: Given) -> None:
    """Run every stage, skipping those that are up to date."""
    _perform("run", logs, out, settings=settings)


@app.command()
@with_settings(*SECTIONS, also=("engine",))
def demo(out: Out = None, *, settings: Given) -> None:
    """Run on a simulated log of trade-credit decisions."""
    from lowtail.api import demo as example
    from lowtail.cli.display import Display

    with Display() as display:
        display.console.print(example.INTRODUCTION)
        result = example.demo(out or Path("runs/demo"), display, settings)
    display.conclude(result)


@app.command()
@with_settings("ingest")
def init(
    logs: Logs,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("lowtail.toml"),
    *,
    settings: Given,
) -> None:
    """Write a commented settings file from what the logs show."""
    import shlex

    from lowtail.api import given
    from lowtail.config.ingest import IngestSettings
    from lowtail.config.settings import Settings
    from lowtail.ingest import settings_template

    roles = IngestSettings(**Settings.merged(given(settings)).of(IngestSettings))
    text = settings_template(logs, roles)
    try:
        with out.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None
    print(f"Wrote {out}.\nNext: {shlex.join(['lowtail', 'run', logs, '--config', str(out)])}")


@app.command()
@with_settings(*SECTIONS, also=("engine",))
def ingest(logs: Logs, out: Out = None, *, settings: Given) -> None:
    """Read the logs into a dataset of transitions."""
    _perform("ingest", logs, out, settings=settings)


def _add_stage(name: str, purpose: str) -> None:
    def stage(run: Run, *, settings: Given) -> None:
        _perform(name, run, settings=settings)

    own = [name] if name in SECTIONS else []
    app.command(name, help=purpose)(with_settings(*own, also=("phi", "device", "engine"))(stage))


_add_stage("fit", "Fit the low-rank models and the logging policy.")
_add_stage("plan", "Plan for every threshold, and pick the one for tau.")
_add_stage("coverage", "Measure how well the logs cover the planned policy.")
_add_stage("baselines", "Train the policies to compare with.")


@app.command()
@with_settings("evaluate", also=("phi", "engine"))
def evaluate(
    run: Run,
    on: Annotated[
        str | None, typer.Option(help="Later logs to score the frozen policies on.")
    ] = None,
    *,
    settings: Given,
) -> None:
    """Estimate every policy's return, and give a verdict."""
    if on is None:
        _perform("evaluate", run, settings=settings)
        return
    from lowtail.api import evaluate_on
    from lowtail.cli.display import Display

    with Display() as display:
        summary = evaluate_on(run, on, listener=display, **settings)
    display.summary(summary)
    display.console.print("\n".join([*summary["evaluation"]["notes"], f"Saved: {summary['file']}"]))


_add_stage("report", "Write the report page.")


@app.command()
@with_settings(*SECTIONS, also=("engine",))
def sweep(
    logs: Logs,
    vary: Annotated[list[str], typer.Option(help="A setting and its values: tau=0.05,0.2.")],
    out: Out = None,
    *,
    settings: Given,
) -> None:
    """Run a grid of settings or seeds, reusing the stages that they share."""
    from lowtail.api import grid
    from lowtail.cli.display import Display

    pairs = (each.partition("=") for each in vary)
    axes = {key.strip().replace("-", "_"): values.split(",") for key, _, values in pairs}
    with Display(notes=False) as display:
        results = grid.sweep(logs, axes, out, listener=display, **settings)
    for result in results:
        display.console.print(f"\n{result.path}", style="bold underline")
        display.summary(result.summary)
    display.console.print("\nNext: lowtail ui")


@app.command()
@with_settings(also=("tau", "min_mean", "phi", "encoding", "decimal", "sheet"))
def act(
    run: Run,
    rows: Annotated[
        str, typer.Argument(help="Episodes so far, or rows with step and reward_so_far.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="A CSV or Parquet file. By default, print.")
    ] = None,
    name: Annotated[str, typer.Option(help="Which of the run's policies.")] = "rep-lcb",
    *,
    settings: Given,
) -> None:
    """Recommend an action for each row of a table."""
    from lowtail.api import table

    scored = table.act(run, rows, name, **settings)
    if out is None:
        print(table.as_csv(scored), end="")
    else:
        table.write_table(scored, out)


@app.command()
def ui(
    run: Annotated[Path | None, typer.Argument(help="Show the store that this run used.")] = None,
    port: Annotated[int, typer.Option(help="The port, on this machine only.")] = 5000,
) -> None:
    """Start the MLflow UI, and print the link to the runs table."""
    from lowtail.adapters.ui import serve

    with suppress(KeyboardInterrupt):
        serve(run, port, lambda link: print(f"Runs table: {link}", flush=True))

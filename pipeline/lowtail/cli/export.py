"""The export command."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from lowtail.cli.commands import Given, Run, app
from lowtail.cli.options import with_settings

SERVE = "MLFLOW_DISABLE_TELEMETRY=true mlflow models serve --env-manager local -m"


@app.command()
@with_settings(also=("tau", "min_mean"))
def export(
    run: Run,
    out: Annotated[
        Path | None, typer.Option(help="The folder to write. By default one under RUN/export/.")
    ] = None,
    name: Annotated[str, typer.Option(help="Which of the run's policies.")] = "rep-lcb",
    register: Annotated[
        str | None, typer.Option(help="Also register the MLflow model under this name.")
    ] = None,
    *,
    settings: Given,
) -> None:
    """Write the policy as ONNX and as an MLflow model."""
    from lowtail.api import export as call

    done = call.export(run, out, name, register=register, **settings)
    print(f"ONNX:    {done.onnx} ({done.onnx.stat().st_size / 1e6:.1f} MB)")
    if done.model_uri:
        print(f"MLflow:  {done.model_uri}")
    print(f"Verdict: {done.verdict}")
    print(f"Next:    {SERVE} {shlex.quote(str(done.path))}")
    for warning in filter(None, (done.warning, done.tracking_problem)):
        print(f"Warning: {warning}", file=sys.stderr)

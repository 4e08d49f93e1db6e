"""The side process behind `Tracker`: python -m lowtail.adapters.mirror RUN.

It reads requests from its input. If it fails, it writes the reason to its output and exits with 1.
"""

from __future__ import annotations

import gc
import os
import queue
import sys
import textwrap
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from filelock import FileLock

from lowtail.adapters.tracking import FINISH
from lowtail.adapters.tracking_store import Store
from lowtail.store.run_reader import PRIVATE

UNUSED_BY_TRACKING = ("pandas", "polars", "pyarrow", "scipy")
"""Optional imports of MLflow that take a third of its start-up time."""


def main(run_path: Path) -> NoReturn:
    sys.stdout = sys.stderr  # the output is kept for the reason, and MLflow prints links
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    try:
        with FileLock(run_path / PRIVATE / "mlflow.lock"):
            _serve(run_path, requests)
    except Exception as error:
        _fail(_root_cause(error))
    os._exit(0)  # tearing MLflow down would only keep the user waiting


def _serve(run_path: Path, requests: queue.SimpleQueue[bytes]) -> None:
    with _lean_start():
        from lowtail.adapters.mlflow_client import Connection
        from lowtail.adapters.mlflow_runs import Mirror

        mirror = Mirror(Connection(Store.from_environment(), _deadline), run_path)
    request = b""
    while FINISH not in request:
        request = requests.get()
        mirror.update()
    if mirror.omissions:
        _fail("; ".join(mirror.omissions))


def _listen(requests: queue.SimpleQueue[bytes]) -> NoReturn:
    while request := os.read(0, 4096):
        requests.put(request)
    os._exit(1)  # the parent has gone


@contextmanager
def _lean_start() -> Iterator[None]:
    """Hide packages that MLflow can do without, and collect no garbage, while it starts."""
    hidden = [name for name in UNUSED_BY_TRACKING if name not in sys.modules]
    gc.disable()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


@contextmanager
def _deadline(seconds: float) -> Iterator[None]:
    """End the process if the block overruns. That bounds every driver, whatever its retries."""
    timer = threading.Timer(seconds, _fail, [f"no answer in {seconds:.0f} s"])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _root_cause(error: BaseException) -> str:
    while cause := error.__cause__ or (not error.__suppress_context__ and error.__context__):
        error = cause
    return str(error) or type(error).__name__


def _fail(reason: str) -> NoReturn:
    brief = textwrap.shorten(Store.from_environment().scrub(reason), 500).rstrip(".")
    os.write(1, brief.encode(errors="replace"))
    os._exit(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

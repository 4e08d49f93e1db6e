"""The MLflow UI, on loopback."""

from __future__ import annotations

import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from lowtail.adapters.tracking_store import DEFAULT_PORT, Receipt, Store, experiment_name
from lowtail.errors import InputError, LowtailError
from lowtail.store.run_reader import read_marker

HOST = "127.0.0.1"
START_SECONDS = 120
STOP_SECONDS = 5


def serve(
    run_path: str | os.PathLike[str] | None,
    port: int = DEFAULT_PORT,
    announce: Callable[[str], None] = print,
) -> None:
    """Serve the local store, or the one that a run used, until interrupted.

    `announce` gets the link to the runs table once it answers. Port 0 is any free port. A store
    that is a server has a UI already, so its link is announced and nothing is started.
    """
    store, experiment_id = _locate(None if run_path is None else Path(run_path))
    if store.is_server:
        announce(store.link(experiment_id))
        return
    port = _free_port(port)
    with tempfile.TemporaryFile() as log:
        with _hangups_as_interrupts(), _server(store, port, log.fileno()) as server:
            if _await_health(server, port):
                announce(store.link(experiment_id, port))
                server.wait()
        log.seek(0)
        said = store.scrub(log.read().decode(errors="replace")).strip().splitlines()[-5:]
    raise LowtailError("\n".join(["The MLflow UI stopped, or never answered. It said:", *said]))


def _locate(run_path: Path | None) -> tuple[Store, str | None]:
    """The store to show, and our experiment in it if that is known."""
    store = Store.from_environment()
    if run_path is None:
        query = "SELECT experiment_id FROM experiments WHERE name = ?"
        experiment_id = next(iter(store.lookup(query, experiment_name())), None)
    else:
        read_marker(run_path)
        receipt = Receipt.read(run_path)
        if receipt is None:
            raise InputError(f"{run_path} is not in MLflow yet. Repeat the command that made it.")
        experiment_id = receipt.experiment_id
        if receipt.store != store.name:  # otherwise the environment's URI has the password
            store = Store(receipt.store)
    if store.file and not store.file.is_file():
        raise InputError(
            f"There is no MLflow store at {store.file}. Make one with `lowtail run` or "
            "`lowtail demo`, or name a run that has one: lowtail ui RUN"
        )
    return store, experiment_id


def _free_port(port: int) -> int:
    try:
        with socket.create_server((HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Choose one with --port.") from None


@contextmanager
def _server(store: Store, port: int, log: int) -> Iterator[subprocess.Popen[bytes]]:
    """MLflow's server, in a process group of its own so that its worker stops with it."""
    options = ["--host", HOST, "--port", str(port), "--workers", "1"]
    settings = {
        "MLFLOW_BACKEND_STORE_URI": store.uri,
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    server = subprocess.Popen(
        [sys.executable, "-P", "-m", "mlflow", "server", *options],
        env=store.environment() | settings,  # arguments would show a password to other users
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        yield server
    finally:
        for request in (signal.SIGTERM, signal.SIGKILL):
            with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(server.pid, request)
                server.wait(STOP_SECONDS)


def _await_health(server: subprocess.Popen[bytes], port: int) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        connection = HTTPConnection(HOST, port, timeout=5)
        with suppress(OSError, HTTPException):
            connection.request("GET", "/health")
            if connection.getresponse().status == 200:
                connection.close()
                return True
        connection.close()
        time.sleep(0.2)
    return False


@contextmanager
def _hangups_as_interrupts() -> Iterator[None]:
    """Unwind on `kill` or a closed terminal, as on Ctrl-C, so that no server is left behind."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGHUP) if in_main else ()
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)

"""Servers for a test, each in a process group of its own."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
"""MLflow starts uvicorn by name."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def running(command, stop=signal.SIGKILL, **options):
    """Starts a server, and gives a function that waits until some check of it passes."""
    with tempfile.TemporaryFile() as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        server = subprocess.Popen(command, start_new_session=True, **streams, **options)

        def wait_until(check, seconds=120):
            deadline = time.monotonic() + seconds
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError):
                    if check():
                        return
                time.sleep(0.5)
            log.seek(0)
            pytest.fail(f"{command} did not start:\n{log.read().decode()[-3000:]}")

        try:
            yield wait_until
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, stop)
            server.wait()

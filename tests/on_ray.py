"""What test_ray.py does on Ray, in a process of its own and a new network namespace.

It leaves run folders, and what else it saw in seen.json, in the working directory.
"""

import fcntl
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

import lowtail
from lowtail.adapters.ray_cluster import connected
from lowtail.adapters.ray_engine import in_tasks
from lowtail.adapters.tracking import Tracker
from lowtail.config.settings import Settings
from lowtail.ingest import buckets
from lowtail.model.fit import Recipe, fit
from lowtail.stages.context import Context
from lowtail.stages.fit import _counted
from lowtail.store.members import write_members
from lowtail.store.run_reader import RunReader

LOGS = "logs.parquet"
SETTINGS = {"tau": 0.1, "updates": 120, "baselines": "bc", "baseline_updates": 20}
SET_FLAGS, UP = 0x8914, 1


def loopback_only():
    assert not any(each.isup for each in psutil.net_if_stats().values()), "not a new namespace"
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))


def unroutable():
    """How often anything in this namespace has tried an address other than loopback."""
    names, counts = map(str.split, Path("/proc/net/snmp").read_text().splitlines()[:2])
    six = Path("/proc/net/snmp6")
    lines = dict(map(str.split, six.read_text().splitlines())) if six.exists() else {}
    return int(counts[names.index("OutNoRoutes")]) + int(lines.get("Ip6OutNoRoutes", 0))


def titled(title):
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if " ".join(child.cmdline()).startswith(title):
                return child
    return None


def sabotage(seen):
    """Kill a worker in the middle of an ingest task, and another once training has begun."""

    def kill(title, ready):
        while not (ready() and (victim := titled(title))):
            time.sleep(0.05)
        sockets = psutil.net_connections()
        seen["listening"] += [each.laddr.ip for each in sockets if each.status == "LISTEN"]
        victim.kill()
        seen["killed"].append(title)

    def training():
        with suppress(OSError):  # the staging folder comes and goes
            return any(
                map(Path.is_file, Path("ray/.lowtail/staging/files").glob("tmp*/" + "?" * 32))
            )

    kill("ray::_perform", lambda: True)
    kill("ray::RayTrainWorker", training)


def die_once(job):
    marker = Path("died")
    if job == 3 and not marker.exists():
        marker.touch()
        psutil.Process().kill()
    return job, os.getpid()


def count_on_both_engines():
    """The sums over the parts, for one and the same draft of a model."""
    run, fits = RunReader("local"), []
    for engine in ("local", "ray"):
        context = Context(run, Settings(engine=engine), lambda done, total: None)
        recipe = Recipe(context.objective, family="smooth", updates=20)
        fits = fits or [fit(context.training(0), recipe, np.random.default_rng(0))]
        write_members(Path("sums") / engine, _counted(context, fits))


def refuse_a_policy():
    """The command's status and message on each engine. This time Ray is found by its address."""
    Path("own.py").write_text("def short(states, step, so_far):\n    return ['prepay']\n")
    shutil.copytree("local", "refused")
    shutil.rmtree("refused/baselines")
    Path("refused/stages/baselines.json").unlink()
    address = connected().get_runtime_context().gcs_address
    program = "import on_ray, lowtail.cli; on_ray.untracked(); lowtail.cli.main()"
    command = [sys.executable, "-c", program, "evaluate", "refused", "--policy", "own:short"]
    for engine in ("local", "ray"):
        done = subprocess.run(
            [*command, "--engine", engine],
            env=os.environ | {"RAY_ADDRESS": address},
            capture_output=True,
            text=True,
        )
        yield done.returncode, done.stderr


def untracked():
    Tracker._has_news = lambda self: False


def main():
    loopback_only()
    untracked()
    buckets.PART_ROWS, seen = 6000, {"killed": [], "listening": []}
    lowtail.run(LOGS, "local", **SETTINGS)
    seen["imported"] = "ray" in sys.modules
    seen["cores"] = connected().cluster_resources()["CPU"]
    threading.Thread(target=sabotage, args=(seen,), daemon=True).start()
    lowtail.run(LOGS, "ray", engine="ray", **SETTINGS)
    seen["repeated"] = lowtail.run(LOGS, "ray", **SETTINGS).skipped
    count_on_both_engines()

    shutil.copytree("local", "later")
    for stage in ("plan", "baselines", "evaluate"):
        Path(f"later/stages/{stage}.json").unlink()
    seen["later"] = lowtail.run(LOGS, "later", engine="ray", **SETTINGS).skipped
    shutil.copytree("local", "grid/baseline_updates=20")
    points = lowtail.sweep(LOGS, {"baseline_updates": [20, 5, 9]}, "grid", engine="ray", **SETTINGS)
    seen["sweep"] = [(each.path.name, each.skipped) for each in points]

    seen["refusals"] = list(refuse_a_policy())
    seen["jobs"] = list(in_tasks(Path(), die_once, range(12)))
    seen["unroutable"] = unroutable()
    Path("seen.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main()

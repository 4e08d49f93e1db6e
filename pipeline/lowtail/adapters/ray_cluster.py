"""Reaching a Ray cluster, or starting one that stays on this machine and tells nobody."""

from __future__ import annotations

import logging
import os
import secrets
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

from lowtail.errors import InputError, LowtailError

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
"""No reports of use, and no upload of the working directory under `uv run`."""
ON_THIS_MACHINE = {
    # On any system. Otherwise Ray listens on the interface that has a route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
}
LOCAL: dict[str, Any] = {"include_dashboard": False, "resources": {"TPU": 0}}
"""On finding a TPU, Ray would ask the cloud's metadata server about it."""


def require_ray() -> None:
    if find_spec("ray") is None:
        raise InputError("The Ray engine needs an extra: pip install 'lowtail[ray]'")


def connected() -> Any:
    """The `ray` module, on the caller's cluster, the one at `RAY_ADDRESS`, or a new local one.

    The connection lasts as long as the process. So does a local cluster.
    """
    require_ray()
    address = os.environ.get("RAY_ADDRESS") or "local"
    for name, value in (QUIET | (ON_THIS_MACHINE if address == "local" else {})).items():
        os.environ.setdefault(name, value)  # Ray reads them as it is imported
    import ray

    if ray.is_initialized():
        return ray
    silent: dict[str, Any] = {"log_to_driver": False, "logging_level": logging.CRITICAL}
    try:
        if address == "local":
            _start(ray, silent)
        else:
            ray.init(address, **silent)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise LowtailError(
            f"Could not reach Ray at {address}: {error}\nCheck RAY_ADDRESS, or use --engine local."
        ) from error
    return ray


def _start(ray: Any, options: dict[str, Any]) -> None:
    """Ray's API server asks three clouds' metadata servers where it is, even with the dashboard
    and the usage reports off, and no option leaves it out. Nothing here needs it.

    The token keeps this machine's other users from running code on the cluster.
    """
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with (
        patch("ray._private.node.Node.start_api_server"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # if Ray was imported before
    ):
        ray.init("local", **LOCAL, **options)


def cores() -> int:
    return max(1, int(connected().cluster_resources().get("CPU", 1)))

"""Data-parallel training with Ray Train: every worker runs one function, and they meet in it."""

from __future__ import annotations

import os
import pickle
import socket
import tempfile
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

from lowtail.adapters.ray_cluster import connected, cores
from lowtail.adapters.ray_engine import RETRIES, Done, Parcel, explained, failure, packed
from lowtail.core.team import Team
from lowtail.errors import LowtailError

MOST_TRAINERS = 4
"""The network is small: with more, waiting for gradients would outweigh computing them."""


def in_a_team(folder: Path, work: Callable[[Team], Done]) -> Done:
    """What `work` gives on the first of some workers. If one dies, they all begin again.

    The workers meet in a temporary folder under `folder`. No checkpoint is written.
    """
    connected()
    train, torch_train = import_module("ray.train"), import_module("ray.train.torch")

    with explained(), tempfile.TemporaryDirectory(dir=folder.absolute()) as meeting:
        trainer = torch_train.TorchTrainer(
            partial(_take_part, Parcel.of(work, folder), meeting),
            torch_config=_without_a_group(),
            scaling_config=train.ScalingConfig(num_workers=min(cores(), MOST_TRAINERS)),
            run_config=train.RunConfig(
                storage_path=meeting, failure_config=train.FailureConfig(max_failures=RETRIES)
            ),
        )
        try:  # in the main thread, Ray Train would take over Ctrl-C and exit with status 0
            return pickle.loads(ThreadPoolExecutor(1).submit(trainer.fit).result().return_value)
        except (train.WorkerGroupError, train.ControllerError) as error:
            causes = getattr(error, "worker_failures", {}).values()
            ours = (cause for cause in causes if isinstance(cause, LowtailError))
            raise next(ours, failure(error)) from error


def _without_a_group() -> Any:
    """Ray Train would have the workers meet at a server that listens on every interface."""
    from ray.train.backend import Backend
    from ray.train.torch import TorchConfig

    return type("Config", (TorchConfig,), {"backend_cls": Backend})()


def _take_part(parcel: Parcel, meeting: str) -> bytes:
    import ray
    from ray.train.collective import broadcast_from_rank_zero

    work, context = parcel.opened(), ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    if ray.util.get_node_ip_address() in ("127.0.0.1", "::1"):
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # or it looks up the host
    store = distributed.FileStore(f"{meeting}/{broadcast_from_rank_zero(uuid.uuid4().hex)}", size)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        done = work(Team(rank, size, _averaged))
        return packed(None if rank else done)
    finally:
        distributed.destroy_process_group()


def _averaged(tensors: list[Tensor]) -> list[Tensor]:
    flat = torch.cat([each.flatten() for each in tensors]) / distributed.get_world_size()
    distributed.all_reduce(flat)
    pieces = flat.split([each.numel() for each in tensors])
    return list(map(Tensor.view_as, pieces, tensors))

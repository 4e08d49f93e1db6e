"""Logs kept as arrays: NumPy archives, D4RL and d3rlpy HDF5, and Minari and d3rlpy datasets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.files import LogFile
from lowtail.ingest.limits import MAX_FEATURES
from lowtail.ingest.names import listed
from lowtail.ingest.table import Table

Nested = Any  # an array, or a dict or sequence of them


def series_of(name: str, values: Nested) -> pl.Series:
    """One cell for each index of the first axis: a value, a list, or a record of those."""
    if isinstance(values, tuple):
        values = dict(enumerate(values))
    if isinstance(values, Mapping):
        return pl.DataFrame([series_of(str(k), v) for k, v in values.items()]).to_struct(name)
    array = np.asarray(values)
    width = int(np.prod(array.shape[1:]))
    if width > MAX_FEATURES:
        raise InputError(
            f"'{name}' has {width:,} values a row, and the limit is {MAX_FEATURES:,}. "
            "Reduce images or other wide observations to features first."
        )
    array = array.reshape(len(array)) if width == 1 else array.reshape(len(array), width)
    if array.dtype.kind in "SO":
        return pl.Series(name, array.astype(str).tolist())
    return pl.Series(name, array.astype(np.float32) if array.dtype == np.float16 else array)


def _from_arrays(arrays: Mapping[str, Array], name: str) -> Table:
    arrays = {key: array for key, array in arrays.items() if array.ndim}
    if not arrays:
        raise InputError(f"{name} holds no arrays. It needs observations, actions and rewards.")
    rows = Counter(map(len, arrays.values())).most_common(1)[0][0]
    if odd := [
        f"'{key}' has {len(array):,}" for key, array in arrays.items() if len(array) != rows
    ]:
        raise InputError(
            f"{name}: most arrays have {rows:,} rows, but {listed(odd)}. "
            "Save one row for each decision in every array."
        )
    return Table.of(pl.DataFrame([series_of(key, array) for key, array in arrays.items()]), name)


def read_npz(file: LogFile) -> Table:
    with np.load(file.whole(), allow_pickle=False) as archive:
        try:
            arrays = dict(archive)
        except ValueError as error:
            raise InputError(
                f"{file} holds Python objects, which are pickles and are never loaded. "
                "Save arrays of numbers or strings."
            ) from error
    return _from_arrays(arrays, file.name)


def read_hdf5(file: LogFile) -> Table:
    import h5py

    with h5py.File(file.whole(), "r") as root:
        folder = Path(file.location).parent
        if "episode_0" in root and not file.remote and (folder / "metadata.json").exists():
            return read_minari_folder(folder, str(Path(file.name).parent))
        arrays = {k: np.asarray(v[()]) for k, v in root.items() if isinstance(v, h5py.Dataset)}
    if "num_episodes" not in arrays:
        return _from_arrays(arrays, file.name)
    return _from_episodes(
        (_d3rlpy_episode(arrays, i) for i in range(int(arrays["num_episodes"]))), file.name
    )


def _d3rlpy_episode(arrays: Mapping[str, Array], index: int) -> dict[str, Nested]:
    """An episode as `ReplayBuffer.dump` writes it. A tuple observation has one array a member."""
    members: list[Array] = []
    while (key := f"observations_{index}_{len(members)}") in arrays:
        members.append(arrays[key])
    observations = tuple(members) or arrays[f"observations_{index}"]
    rest = (arrays[f"{key}_{index}"] for key in ("actions", "rewards", "terminated"))
    return _with_one_flag(observations, *rest)


def _with_one_flag(
    observations: Nested, actions: Array, rewards: Array, terminated: object
) -> dict[str, Nested]:
    ends = (np.arange(len(rewards)) == len(rewards) - 1) & bool(terminated)
    observations = tuple(observations) if isinstance(observations, list) else observations
    return {
        "observations": observations,
        "actions": actions,
        "rewards": rewards,
        "terminated": ends,
    }


def read_d3rlpy(dataset: Any) -> Table:
    episodes = (
        _with_one_flag(each.observations, each.actions, each.rewards, each.terminated)
        for each in dataset.episodes
    )
    return _from_episodes(episodes, "the d3rlpy dataset")


def read_minari_folder(data: Path, name: str) -> Table:
    try:
        import minari
    except ImportError as error:
        raise InputError(
            f"{name} is a Minari dataset. To read it, run: pip install 'lowtail[minari]'"
        ) from error
    return read_minari(minari.MinariDataset(data), name)


def read_minari(dataset: Any, name: str = "the Minari dataset") -> Table:
    episodes = (
        {
            "observations": _sliced(each.observations, slice(None, -1)),
            "next_observations": _sliced(each.observations, slice(1, None)),
            "actions": each.actions,
            "rewards": each.rewards,
            "terminated": each.terminations,
            "truncated": each.truncations,
        }
        for each in dataset.iterate_episodes()
    )
    return _from_episodes(episodes, name)


def _sliced(values: Nested, rows: slice) -> Nested:
    if isinstance(values, Mapping):
        return {key: _sliced(member, rows) for key, member in values.items()}
    if isinstance(values, tuple):
        return tuple(_sliced(member, rows) for member in values)
    return values[rows]


def _joined(pieces: list[Nested]) -> Nested:
    if isinstance(pieces[0], Mapping):
        return {key: _joined([piece[key] for piece in pieces]) for key in pieces[0]}
    if isinstance(pieces[0], tuple):
        return tuple(_joined(list(members)) for members in zip(*pieces, strict=True))
    return np.concatenate(pieces)


def _from_episodes(episodes: Iterable[dict[str, Nested]], name: str) -> Table:
    numbered = []
    for index, episode in enumerate(episodes):
        steps = np.arange(len(episode["rewards"]))
        numbered.append({"episode": np.full_like(steps, index), "step": steps, **episode})
    if not numbered:
        raise InputError(f"{name} has no episodes.")
    return Table.of(pl.DataFrame([series_of(k, v) for k, v in _joined(numbered).items()]), name)

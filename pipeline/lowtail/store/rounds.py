"""An exploration on disk: `rounds/NNNN/` and `logs/round-NNNN.parquet`.

A round's folder is renamed into place last, so a round is finished or absent.
"""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, ValidationError

from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.errors import InputError
from lowtail.evaluation.figures import Interval
from lowtail.planning.policy import Member
from lowtail.store.files import flush, remove, write_json
from lowtail.store.records import OutputFile
from lowtail.store.run_reader import PRIVATE
from lowtail.store.tensors import read_tensors, write_tensors

if TYPE_CHECKING:
    import polars as pl

ROUNDS, LOGS = "rounds", "logs"
RECORD, POLICY, KEPT = "round.json", "policy.safetensors", "kept.parquet"


class Learned(BaseModel):
    """A round's policy, apart from its tensors, and what is known of it."""

    model_config = ConfigDict(frozen=True)

    columns: Schema
    objective: Objective
    trial_episodes: int
    cvar: Interval  # of its trial
    mean: Interval
    bonus: float  # that the exploring policy expected to collect, in ranges of the return
    relative_condition_number: float | None  # of the policy, on the rows of D and D′
    clusters: int


class Round(BaseModel):
    """A finished round. The first has no policy."""

    model_config = ConfigDict(frozen=True)

    number: int
    params: dict[str, Any]  # the settings that every round shares
    episodes: int  # played in the simulator so far
    seconds: float  # so far
    longest: int = 0  # the steps of the longest episode so far
    learned: Learned | None = None
    best: int | None = None  # the round with the best policy so far
    files: list[OutputFile] = []


def read_rounds(folder: Path) -> list[Round]:
    """The finished rounds, in order."""
    rounds: list[Round] = []
    while (file := _folder(folder, len(rounds)) / RECORD).exists():
        try:
            rounds.append(Round.model_validate_json(file.read_bytes()))
        except ValidationError:
            raise _damaged(file, len(rounds)) from None
    return rounds


def read_policy(folder: Path, done: Round) -> Member:
    return read_tensors(_checked(folder, done, POLICY), Member)


def read_log(folder: Path, done: Round) -> pl.DataFrame:
    return _read_table(_checked(folder, done, _log_name(done)))


def read_kept(folder: Path, done: Round) -> pl.DataFrame:
    """The round's rows of D and D′."""
    return _read_table(_checked(folder, done, KEPT))


def write_round(
    folder: Path, done: Round, log: pl.DataFrame, kept: pl.DataFrame, policy: Member | None
) -> Round:
    staging, home = folder / PRIVATE / "round", _folder(Path(), done.number)
    remove(staging)
    for name in (home, LOGS):
        (staging / name).mkdir(parents=True)
    place = Path(LOGS, _log_name(done))
    for name, table in ((place, log), (home / KEPT, kept)):
        content = io.BytesIO()  # polars would hide a full disk's OSError
        table.write_parquet(content, compression="lz4")
        (staging / name).write_bytes(content.getbuffer())
    if policy is not None:
        write_tensors(staging / home / POLICY, policy)
    written = sorted(file for file in staging.rglob("*") if file.is_file())
    for file in written:
        flush(file)
    done = done.model_copy(update={"files": [OutputFile.describe(f, staging) for f in written]})
    write_json(staging / home / RECORD, done)
    for name in (place, home):
        (folder / name).parent.mkdir(exist_ok=True)
        (staging / name).replace(folder / name)
    remove(staging)
    return done


def drop_unfinished(folder: Path, rounds: Sequence[Round]) -> None:
    """Delete the logs and folders of any later round than these."""
    for path in [*folder.glob(f"{LOGS}/round-[0-9]*.parquet"), *folder.glob(f"{ROUNDS}/[0-9]*")]:
        number = path.stem.removeprefix("round-")
        if number.isdigit() and int(number) >= len(rounds):
            remove(path)


def _log_name(done: Round) -> str:
    return f"round-{done.number:04d}.parquet"


def _read_table(file: Path) -> pl.DataFrame:
    import polars as pl  # serving a policy does without it

    return pl.read_parquet(file, glob=False)


def _folder(folder: Path, number: int) -> Path:
    return folder / ROUNDS / f"{number:04d}"


def _checked(folder: Path, done: Round, ending: str) -> Path:
    file = next(file for file in done.files if file.path.endswith(ending))
    if not file.is_intact(folder):
        raise _damaged(folder / file.path, done.number)
    return folder / file.path


def _damaged(file: Path, number: int) -> InputError:
    return InputError(
        f"{file} is missing or damaged. To play again from that round, delete "
        f"{_folder(Path(), number)} there, and repeat the explore command."
    )

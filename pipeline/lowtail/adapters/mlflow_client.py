"""A connection to an MLflow store in which no call can hang. Only the side process imports it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from lowtail.adapters.tracking_store import Store
from lowtail.errors import LowtailError

Deadline = Callable[[float], AbstractContextManager[None]]

REMOTE_SECONDS = 6
LOCAL_SECONDS = 60  # several runs may be queueing for one SQLite file
SLOWEST_UPLOAD = 50_000  # bytes a second


class Connection:
    """An `MlflowClient` whose calls each have a deadline."""

    def __init__(self, store: Store, deadline: Deadline) -> None:
        self.store = store
        self._deadline = deadline
        self._seconds = LOCAL_SECONDS if store.file else REMOTE_SECONDS
        if store.file:
            _create_database(store.file)
        elif store.is_database:
            with deadline(self._seconds):
                sqlalchemy.create_engine(store.uri).connect().close()
        self._client = MlflowClient(store.uri)  # no deadline: it may be creating tables

    def call(self, method: str, *args: Any, size: int = 0, **options: Any) -> Any:
        """Call a method of `MlflowClient`, with extra time to send `size` bytes."""
        with self._deadline(self._seconds + size / SLOWEST_UPLOAD):
            return getattr(self._client, method)(*args, **options)

    def experiment(self, name: str) -> Any:
        """The experiment of that name, created if need be."""
        found = self.call("get_experiment_by_name", name)
        if found is None:
            try:
                self.call("create_experiment", name, self._artifact_location())
            except MlflowException as error:  # another run may have been quicker
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
            found = self.call("get_experiment_by_name", name)
        if found.lifecycle_stage != "active":
            raise LowtailError(
                f"the experiment {name!r} is deleted. Restore it with `mlflow experiments restore "
                f"-x {found.experiment_id}`, or name another in MLFLOW_EXPERIMENT_NAME"
            )
        return found

    def _artifact_location(self) -> str | None:
        """A server chooses for itself. A bare database gets a folder beside it, or here."""
        if not self.store.is_database:
            return None
        folder = self.store.file.parent if self.store.file else Path.cwd()
        return (folder / "mlartifacts").as_uri()


def _create_database(file: Path) -> None:
    """Create a SQLite store whole or not at all: MLflow's migrations are not one transaction."""
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    def exists() -> bool:
        return file.exists() and file.stat().st_size > 0

    if exists():
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{file}.lock"):
        if not exists():
            draft = Path(f"{file}.part")
            draft.unlink(missing_ok=True)
            artifacts = (file.parent / "mlartifacts").as_uri()
            SqlAlchemyStore(Store.at(draft).uri, artifacts).engine.dispose()
            draft.replace(file)

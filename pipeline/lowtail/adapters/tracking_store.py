"""Where MLflow keeps its record, and what a run folder remembers of it. MLflow is not imported."""

from __future__ import annotations

import os
import re
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from pydantic import BaseModel, ValidationError

from lowtail.store.files import digest, write_json
from lowtail.store.run_reader import PRIVATE, RunReader

DEFAULT_PORT = 5000
VIEW = "lowtail"
"""The name of the saved view that shows the policies' figures as columns of the runs table."""

_SQLITE = "sqlite:///"
_USER = re.compile(r"(?<=://).*@", re.DOTALL)
_RECEIPT = f"{PRIVATE}/mlflow.json"


@dataclass(frozen=True)
class Store:
    """A tracking store. Its `uri` may hold a password, so only its `name` is shown or saved."""

    uri: str = field(repr=False)

    @classmethod
    def from_environment(cls) -> Store:
        """MLFLOW_TRACKING_URI, or mlflow.db in the working directory."""
        store = cls(os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}mlflow.db")
        if store.file is None:
            return store
        _, mark, options = store.uri.partition("?")
        return cls(cls.at(store.file).uri + mark + options)

    @classmethod
    def at(cls, file: Path) -> Store:
        """The SQLite store in a file."""
        escapes = {ord(character): f"%{ord(character):02X}" for character in "%?#"}
        return cls(_SQLITE + file.resolve().as_posix().translate(escapes))

    @property
    def file(self) -> Path | None:
        """The database of a SQLite store."""
        if not self.uri.startswith(_SQLITE):
            return None
        return Path(unquote(self.uri.removeprefix(_SQLITE).partition("?")[0]))

    @property
    def is_server(self) -> bool:
        """Whether the store is an MLflow server, which has a UI of its own."""
        return self.uri.startswith(("http://", "https://"))

    @property
    def is_database(self) -> bool:
        return self.uri.startswith(("sqlite", "postgresql", "mysql", "mssql"))

    @property
    def name(self) -> str:
        """The URI without its user, password and options."""
        return (self.uri if self.file else _USER.sub("", self.uri)).partition("?")[0]

    def scrub(self, text: str) -> str:
        """`text` without the secrets in the URI, however a library has quoted them."""
        user = None if self.file else _USER.search(self.uri)
        login = user[0].removesuffix("@") if user else ""
        values = re.findall(r"[?&][^=&]*=([^&]+)", self.uri)
        secrets = {login, *login.split(":", 1), *re.split("[:/?#@]", login), *values}
        text = text.replace(self.uri, self.name)
        for secret in sorted(secrets | set(map(unquote, secrets)), key=len, reverse=True):
            if secret:
                text = re.sub(rf"(?<!\w){re.escape(secret)}(?!\w)", "***", text)
        return text

    def link(self, experiment_id: str | None, port: int = DEFAULT_PORT) -> str:
        """The runs table: on the server, or on a local UI at `port`."""
        base = self.name.rstrip("/") if self.is_server else f"http://127.0.0.1:{port}"
        if experiment_id is None:
            return f"{base}/#/experiments?workflowType=machine_learning"
        options = f"workflowType=machine_learning&viewStateShareKey={VIEW}"
        return f"{base}/#/experiments/{experiment_id}/runs?{options}"

    def environment(self) -> dict[str, str]:
        """The environment in which MLflow talks to this store and to nothing else."""
        return os.environ | {
            "MLFLOW_TRACKING_URI": self.uri,
            "MLFLOW_DISABLE_TELEMETRY": "true",
            "MLFLOW_MODEL_CATALOG_URI": "",
        }

    def lookup(self, query: str, *values: str) -> list[str]:
        """The first column of a read-only query. Nothing, unless this is a readable SQLite file."""
        if self.file is None:
            return []
        try:
            with closing(sqlite3.connect(f"{self.file.as_uri()}?mode=ro", uri=True)) as database:
                return [str(row[0]) for row in database.execute(query, values)]
        except sqlite3.Error:
            return []


class Receipt(BaseModel):
    """What was last mirrored in full, and where."""

    store: str
    experiment: str
    experiment_id: str
    state: str
    run_ids: list[str]

    @classmethod
    def read(cls, run_path: Path) -> Receipt | None:
        try:
            return cls.model_validate_json((run_path / _RECEIPT).read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write(self, run_path: Path) -> None:
        write_json(run_path / _RECEIPT, self)

    def holds(self, run: RunReader, store: Store) -> bool:
        """Whether the store can be seen, without MLflow, to have all of the run."""
        if (self.store, self.experiment, self.state) != (store.name, experiment_name(), state(run)):
            return False
        query = (
            "SELECT run_uuid FROM runs "
            "WHERE run_uuid = ? AND status = 'FINISHED' AND lifecycle_stage = 'active'"
        )
        return all(store.lookup(query, run_id) for run_id in self.run_ids)


def experiment_name() -> str:
    return os.environ.get("MLFLOW_EXPERIMENT_NAME") or "lowtail"


def identity(run: RunReader) -> str:
    """Names a run folder in a store. A copy of the folder is another run."""
    return digest([run.id, run.path.resolve()])[:32]


def state(run: RunReader) -> str:
    """Changes whenever there is something new to mirror."""
    return digest([identity(run), *((r.fingerprint, r.outputs) for r in run.records.values())])

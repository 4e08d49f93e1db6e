"""From a source to a dataset: the steps of ingest, in order.

The files are copied to chunks in their own order, a survey finds each row's episode, whole
episodes are sent to buckets, and each bucket becomes a part. No step holds more than one of those
in memory. Small logs take the same steps, with one chunk and one bucket.
"""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl
import pyarrow as pa

from lowtail.config.ingest import IngestSettings
from lowtail.core.objective import Objective
from lowtail.core.schema import Schema
from lowtail.core.transitions import Transitions
from lowtail.ingest import account, buckets, leaks, scratch
from lowtail.ingest.build import build, name_episodes
from lowtail.ingest.dataset import Ingested, part_path, to_transitions
from lowtail.ingest.dealing import by_content
from lowtail.ingest.episodes import with_episodes
from lowtail.ingest.peers import Each
from lowtail.ingest.pieces import read_chunks
from lowtail.ingest.roles import find_roles
from lowtail.ingest.sources import read_table
from lowtail.ingest.survey import all_groups, survey
from lowtail.ingest.writing import Order, Written, write_episodes, write_rows


def ingest_logs(
    source: object, settings: IngestSettings, folder: Path, each: Each = map
) -> Ingested:
    """Read, check and encode logs into parts in a new `folder`, with scratch files beside it.

    Any fault is an `InputError` that says where it is.
    """
    folder.mkdir(parents=True)
    folder = folder.absolute()
    with TemporaryDirectory(prefix="scratch-", dir=folder.parent) as name:
        work = Path(name)
        chunks = read_chunks(source, settings, buckets.PART_ROWS, work, each)
        pa.default_memory_pool().release_unused()
        surveyed = survey(chunks, settings, work, each)
        roles, layout = surveyed[0].roles, surveyed[0].layout
        count, groups = buckets.count_for(sum(c.rows for c in chunks)), all_groups(surveyed)
        shared = None if groups is None or count == 1 else scratch.save(groups, work / "groups")
        order = Order(chunks[0].heading, roles, settings, layout, count, shared, work, folder)
        written = (write_rows if layout.unordered else write_episodes)(order, surveyed, each)
    return _accounted(order, written, None if groups is None else groups.height)


def _accounted(order: Order, written: list[Written], groups: int | None) -> Ingested:
    heading, roles, loose = order.heading, order.roles, order.layout.loose
    reading = written[0].reading
    schema, tallies = reading.schema, [part.tally for part in written]
    warnings = leaks.check_leaks(_first_parts(order, written), schema, roles, heading.name)
    summary = account.summarise(heading, roles, tallies, schema, loose)
    lowest = min(range(len(tallies)), key=lambda index: tallies[index].first_episode)
    example = _scan(order.parts, lowest).head(summary["longest_episode"]).collect()
    remarks = reading.notes + warnings
    notes = account.explain(heading, roles, example, tallies, schema, summary, remarks)
    parts = [part.record for part in written]
    return Ingested(
        schema, reading.objective, loose, summary, notes, parts, groups or summary["episodes"]
    )


def _scan(folder: Path, index: int) -> pl.LazyFrame:
    return pl.scan_parquet(part_path(folder, index), glob=False, hive_partitioning=False)


def _first_parts(order: Order, written: list[Written]) -> pl.DataFrame:
    """Enough of the dataset to look for leaks in."""
    frames, rows, episodes = [], 0, 0
    for index, part in enumerate(written):
        frames.append(_scan(order.parts, index).select(leaks.COLUMNS).collect())
        rows, episodes = rows + part.record.rows, episodes + part.record.episodes
        if episodes >= leaks.SAMPLE or rows >= leaks.MOST_ROWS:
            break
    return frames[0] if len(frames) == 1 else pl.concat(frames).sort("episode", "step")


def read_later_logs(
    source: object, settings: IngestSettings, schema: Schema, objective: Objective
) -> Transitions:
    """New logs in memory, encoded exactly as the logs that gave `schema` were."""
    table = read_table(source, settings)
    settings = settings.model_copy(
        update={
            "state": tuple(table.require(column, "the state") for column in schema.state_columns),
            "action": tuple(dict.fromkeys(part.column for part in schema.action_parts)),
            "reward": None,
            schema.sense: schema.reward_name,
            "horizon": objective.horizon or "inf",
            "gamma": objective.gamma,
            **dict.fromkeys(("compare", "ignore", "categorical"), ()),
        }
    )
    roles = find_roles(table, settings)
    layout, ids = name_episodes(table, roles, settings, schema)
    frame, _ = build(with_episodes(table.keep(roles.used), ids), roles, settings, layout, schema)
    return to_transitions(by_content(frame) if layout.unordered else frame, schema, layout.loose)

"""The dataset on disk."""

import json
from dataclasses import fields

import numpy as np
import polars as pl
import pytest

from ingest.samples import business, read
from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest import buckets, ingest_logs
from lowtail.store import dataset as store

LOG = business().with_columns(
    rule=pl.lit("low"), propensity=0.5, allowed=pl.lit("low|high|none"), firm=pl.lit("a")
)
SETTINGS = {"compare": "rule", "group": "firm", "history": 1, "gamma": 0.9}


def write(source, folder, **settings):
    dataset = ingest_logs(source, IngestSettings(**settings), folder / store.TRANSITIONS)
    return store.write_manifest(dataset, folder)


def test_what_is_read_is_what_was_written(tmp_path):
    write(LOG.reverse(), tmp_path, **SETTINGS)
    dataset = read(LOG, **SETTINGS)
    assert store.read_schema(tmp_path) == dataset.schema
    assert store.read_objective(tmp_path) == dataset.objective
    stored, original = store.read_part(tmp_path, 0), dataset.transitions()
    for field in fields(stored):
        np.testing.assert_array_equal(getattr(stored, field.name), getattr(original, field.name))
    assert store.read_compared_part(tmp_path, 0)["rule"].tolist() == [1] * 21
    assert "rule" not in dataset.schema.state_columns


def test_any_parquet_reader_sees_the_users_labels(tmp_path):
    write(LOG.reverse(), tmp_path, **SETTINGS)
    table = pl.read_parquet(tmp_path / "transitions")
    assert table.select("episode", "state:segment", "action", "reward").rows() == (
        business().select("episode", "segment", "action", "reward").rows()
    )


@pytest.mark.parametrize("part_rows", [6, 100])
def test_the_digest_depends_only_on_the_content(tmp_path, monkeypatch, part_rows):
    monkeypatch.setattr(buckets, "PART_ROWS", part_rows)
    business().reverse().write_csv(tmp_path / "log.csv")
    changed = business().with_columns(pl.col("reward").replace(business()["reward"][-1], 0))
    logs = [business(), tmp_path / "log.csv", changed]
    digests = [write(log, tmp_path / str(i)) for i, log in enumerate(logs)]
    digests.append(write(business(), tmp_path / "discounted", gamma=0.5))
    assert digests[0] == digests[1]
    assert len(set(digests)) == 3
    assert len(digests[0]) <= 32


@pytest.mark.parametrize("name", ["dataset.json", "transitions/part-00000.parquet"])
def test_a_truncated_file_is_reported(tmp_path, name):
    write(LOG, tmp_path, **SETTINGS)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is missing or damaged"):
        store.read_part(tmp_path, 0)


def test_a_newer_format_is_reported(tmp_path):
    (tmp_path / "dataset.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match=r"format 2.*Upgrade"):
        store.read_schema(tmp_path)


@pytest.mark.parametrize("group", [None, "segment"])
def test_parts_number_episodes_and_groups_over_the_whole_dataset(tmp_path, monkeypatch, group):
    monkeypatch.setattr(buckets, "PART_ROWS", 35)
    log = business(40).with_columns(rule=pl.col("action"))
    write(log, tmp_path, group=group, compare="rule")
    assert store.part_count(tmp_path) == 4
    parts = [store.read_part(tmp_path, index) for index in range(4)]
    episodes = np.concatenate([part.episodes[part.first_rows] for part in parts])
    assert episodes.tolist() == list(range(40))
    groups = np.concatenate([part.groups for part in parts])
    names = pl.read_parquet(tmp_path / store.TRANSITIONS)["group" if group else "episode"]
    assert set(groups) == set(range(3 if group else 40))
    assert (
        len(set(zip(groups, names, strict=True))) == store.group_count(tmp_path) == len(set(groups))
    )
    assert store.read_compared_part(tmp_path, 2)["rule"].tolist() == parts[2].actions.tolist()

"""What ingest understood, as figures for the summary and as sentences for the user."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl

from lowtail.core.objective import Objective
from lowtail.core.schema import Feature, Schema
from lowtail.core.transitions import Array
from lowtail.ingest.actions import near_twins
from lowtail.ingest.dataset import STATE, state_matrix
from lowtail.ingest.names import counted, listed, words
from lowtail.ingest.roles import Roles
from lowtail.ingest.table import Table

SHOWN_STEPS = 3
SHOWN_FEATURES = 6
_MOST_VALUES = 50  # of a column that is named like an id
_CHOSEN = {
    "named": "State",
    "recognised": "State, recognised by name",
    "remaining": "State, taken to be every column without another role",
}


@dataclass(frozen=True)
class Tally:
    """What one part adds to the account."""

    counts: Counter[str]
    actions: Array  # [A], the rows of each
    empty: Counter[str]  # cells, by feature
    longest: int
    first_episode: Any
    id_values: dict[str, set[Any]]  # some values of each feature that is named like an id


def tally(frame: pl.DataFrame, schema: Schema, objective: Objective) -> Tally:
    short = frame["truncated"] & (frame["step"] + 1 < objective.steps)
    counts = {name: int(frame[name].sum()) for name in ("terminated", "truncated", "has_next")}
    states = {f.name: frame[STATE + f.name] for f in schema.present_features}
    return Tally(
        counts=Counter(counts | {"rows": frame.height, "incomplete": int(short.sum())}),
        actions=np.bincount(frame["action_index"], minlength=len(schema.combinations)),
        empty=Counter({name: cells.null_count() for name, cells in states.items()}),
        longest=int(frame["step"].to_numpy().max()) + 1,
        first_episode=frame["episode"].to_physical()[0],
        id_values={
            name: set(cells.unique().head(_MOST_VALUES + 1))
            for name, cells in states.items()
            if "id" in words(name)
        },
    )


def summarise(
    table: Table, roles: Roles, tallies: list[Tally], schema: Schema, loose: bool
) -> dict[str, Any]:
    """The `data` part of a run's summary. It is strict JSON."""
    counts = sum((each.counts for each in tallies), Counter[str]())
    empty = sum((each.empty for each in tallies), Counter[str]())
    labels = schema.action_labels
    return {
        "rows": counts["rows"],
        "episodes": counts["terminated"] + counts["truncated"],
        "actions": [list(label) if isinstance(label, tuple) else label for label in labels],
        "action_counts": np.sum([each.actions for each in tallies], axis=0).tolist(),
        "action_edges": {name: list(edges) for name, edges in schema.action_edges.items()},
        "state_columns": list(schema.state_columns),
        "features": len(schema.features),
        "longest_episode": max(each.longest for each in tallies),
        "terminated": counts["terminated"],
        "cut_off": counts["truncated"],
        "incomplete": counts["incomplete"],
        "rows_with_next_state": counts["has_next"],
        "blank_rows": table.blank_rows,
        "empty_cells": {f.name: empty[f.name] for f in schema.present_features if empty[f.name]},
        "loose": loose,
        "logged_propensities": bool(roles.propensity),
    }


def explain(
    table: Table,
    roles: Roles,
    frame: pl.DataFrame,
    tallies: list[Tally],
    schema: Schema,
    summary: dict[str, Any],
    remarks: list[str],
) -> list[str]:
    """Each column's role, the first episode of `frame`, an account of every row, then warnings."""
    files = f" ({len(table.files):,} files)" if len(table.files) > 1 else ""
    units = "" if summary["loose"] else f" in {counted(summary['episodes'], 'episode')}"
    notes = [
        f"Read {counted(summary['rows'], 'row')}{units} from {table.name}{files}.",
        *table.notes[:10],
        *_roles(roles, schema),
        *_actions(schema),
        *_example(frame, schema),
        *_rows(summary),
        *remarks,
        *_doubts(tallies, summary["rows"], schema, roles),
    ]
    return sorted(notes, key=lambda note: note.startswith("Warning"))


def _kind(feature: Feature) -> str:
    if feature.kind == "text":
        return f"{feature.name} ({counted(len(feature.categories or ()), 'label')})"
    return feature.name + {"flag": " (flag)", "time": " (date)"}.get(feature.kind, "")


def _roles(roles: Roles, schema: Schema) -> list[str]:
    found = roles.singles | {"action": listed(roles.action), roles.sense: schema.reward_name}
    found |= {"compared policies": listed(roles.compare)} if roles.compare else {}
    notes = [
        "Roles: " + "; ".join(f"{role} = {column}" for role, column in found.items()) + ".",
        f"{_CHOSEN[roles.state_chosen]}: {listed(map(_kind, schema.present_features), 30)}.",
        f"Next state: {listed(roles.next_state, 6) or 'the next row of the same episode'}.",
    ]
    if schema.history:
        notes.append(f"The state also holds the last {counted(schema.history, 'row')}.")
    inputs = [
        c for c in roles.reward_inputs if c not in (roles.reward, *roles.state, *roles.action)
    ]
    if inputs:
        notes.append(f"Used only to compute the {roles.sense}: {listed(inputs)}.")
    if roles.unused:
        unused = (f"{column} ({why})" if why else column for column, why in roles.unused.items())
        notes.append(f"Not used: {listed(unused, 30)}.")
    return notes


def _actions(schema: Schema) -> list[str]:
    names = schema.action_names
    notes = [f"{counted(len(names), 'action')}: {listed(names)}."]
    if len(schema.action_parts) > 1:
        possible = np.prod([float(len(part.labels)) for part in schema.action_parts])
        notes.append(f"The logs hold {len(names):,} of {possible:,.0f} possible combinations.")
    for part in (part for part in schema.action_parts if part.edges is not None):
        zero = ", with zero in a bin of its own" if part.zero_apart else ""
        notes.append(
            f"'{part.name}' was binned at {listed(f'{edge:.6g}' for edge in part.edges or ())}"
            f"{zero}. Each bin is named by its median; --action-edges sets other edges."
        )
    return notes


def _example(frame: pl.DataFrame, schema: Schema) -> list[str]:
    later_starts = (frame["step"] == 0).arg_true()[1:2]
    episode = frame.head(later_starts[0] if len(later_starts) else frame.height)
    shown, names = episode.head(SHOWN_STEPS), schema.action_names
    width = min(len(schema.present_features), SHOWN_FEATURES)
    end = "ends" if episode["terminated"][-1] else "is cut off"
    notes = [
        f"Episode {episode['episode'][0]} {end} after {counted(episode.height, 'step')}, "
        f"with a total {schema.sense} of {episode['reward'].sum():.6g}. It begins:"
    ]
    for step, state in enumerate(state_matrix(shown, schema)):
        cells = ", ".join(schema.describe(i, state[i]) for i in range(width))
        more = ", ..." if width < len(schema.features) else ""
        notes.append(
            f"  step {step}: {cells}{more}; action {names[shown['action_index'][step]]}; "
            f"{schema.sense} {shown['reward'][step]:.6g}"
        )
    return notes


def _rows(summary: dict[str, Any]) -> list[str]:
    with_next, ended = summary["rows_with_next_state"], summary["terminated"]
    blank = summary["blank_rows"]
    notes = [
        f"Every row is used: {with_next:,} with a next state, {ended:,} at a real end, and "
        f"{summary['rows'] - with_next - ended:,} at a cut-off with no next state."
        + (f" Skipped {counted(blank, 'blank row')}." if blank else "")
    ]
    if summary["incomplete"] and not summary["loose"]:
        notes.append(
            f"Cut off before the horizon: {counted(summary['incomplete'], 'episode')}. Their "
            "transitions are used, but their partial sums are not counted as returns."
        )
    if summary["empty_cells"]:
        counts = (f"{count:,} in {name}" for name, count in summary["empty_cells"].items())
        notes.append(f'Empty state cells, read as "not measured": {listed(counts, 10)}.')
    return notes


def _doubts(tallies: list[Tally], rows: int, schema: Schema, roles: Roles) -> list[str]:
    notes = []
    if len(schema.combinations) == 1:
        notes.append("Warning: the logs hold only one action, so there is nothing to choose.")
    for feature in schema.present_features:
        labels = feature.categories or ()
        notes += [
            f"Warning: '{feature.name}' has both {one!r} and {other!r}, which count as different."
            for one, other in near_twins(labels)[:1]
        ]
        values = set().union(*(each.id_values.get(feature.name, ()) for each in tallies))
        named_id = roles.state_chosen != "named" and len(values) > _MOST_VALUES
        if named_id or len(labels) > max(20, rows / 2):
            notes.append(
                f"Warning: '{feature.name}' is in the state, but looks like an id or a comment. "
                "If it is, leave it out with --ignore, or name it with --group."
            )
    return notes

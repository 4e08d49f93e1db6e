"""Users' own functions, which take raw rows and speak in the user's labels and sign."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from lowtail.core.schema import Schema
from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.evaluation.replay import Decide
from lowtail.ingest.encoding import decode_states, encode_actions
from lowtail.model.representation import SuppliedFeatures


def supplied_features(phi: Callable[..., Any] | None, schema: Schema) -> SuppliedFeatures | None:
    """From `phi(states, action)`, which gives [n, D] for a frame of states and one action label."""
    if phi is None:
        return None

    def features(states: Array) -> Array:
        frame = decode_states(schema, states)
        tables = [np.asarray(phi(frame, label), float) for label in schema.action_labels]
        shapes = {table.shape for table in tables}
        if len(shapes) > 1 or tables[0].ndim != 2 or len(tables[0]) != len(states):
            raise InputError(
                f"phi gave the shapes {sorted(shapes)} for {len(states)} states. "
                "It must give one row for each state, of one width for every action."
            )
        stacked = np.stack(tables, 1)
        if not np.isfinite(stacked).all():
            raise InputError("phi gave a value that is empty or infinite. Give finite features.")
        return stacked

    return features


def own_policy(name: str, policy: Callable[..., Any], schema: Schema) -> Decide:
    """From `policy(states, step, reward_so_far)`, which gives an action label for each row."""

    def decide(states: Array, allowed: Array, step: int, earned: Array) -> Array:
        labels = policy(decode_states(schema, states), step, schema.sign * earned)
        actions = encode_actions(schema, labels)
        if len(actions) != len(states):
            raise InputError(
                f"The policy {name} gave {len(actions)} actions for {len(states)} rows. "
                "It must give one action label for each row."
            )
        return actions

    return decide

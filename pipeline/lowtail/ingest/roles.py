"""Which column plays which role: as the settings say, or else as its name suggests."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

import polars as pl

from lowtail.config.ingest import IngestSettings
from lowtail.errors import InputError
from lowtail.ingest.cells import kind_of, try_numbers
from lowtail.ingest.names import bare, fold, listed
from lowtail.ingest.table import Table

# Bare names, the likeliest first.
SYNONYMS = {
    role: tuple(names.split())
    for role, names in {
        "episode": "episode episodeid epsid mdpid traj trajid trajectory trajectoryid episodeindex",
        "step": "step timestep stepid stepindex sequencenumber t timestamp datetime date time",
        "action": "action actions a:action act a",
        "reward": "reward rewards r:reward rew r click",
        "cost": "cost costs",
        "terminated": "terminated terminateds terminal terminals terminations done dones",
        "truncated": "truncated truncateds truncations timeout timeouts",
        "propensity": "propensity propensityscore actionprob actionprobability pscore",
        "allowed": "allowed allowedactions possibleactions availableactions actionmask",
        "group": "",
    }.items()
}
_STATE = re.compile(
    r"(obs|observations?)([\W_].*|\d+)?|state[\W_]?(\d+|features)|o:.*|user_feature_.*"
)
_NEVER_STATE = {"reward", "rewards", "rewardsofar"}.union(
    *(SYNONYMS[role] for role in ("episode", "terminated", "truncated", "propensity"))
)
NO_COLUMN = "none"


@dataclass
class Roles:
    """Columns as the table spells them. `reward` may be an expression over `reward_inputs`."""

    episode: str | None = None
    step: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    propensity: str | None = None
    allowed: str | None = None
    group: str | None = None
    action: tuple[str, ...] = ()
    reward: str | None = None
    reward_inputs: tuple[str, ...] = ()
    sense: Literal["reward", "cost"] = "reward"
    compare: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    state: tuple[str, ...] = ()
    next_state: tuple[str, ...] = ()  # empty, or one for each state column
    state_chosen: Literal["named", "recognised", "remaining"] = "named"
    unused: dict[str, str] = field(default_factory=dict)  # column: why

    @property
    def singles(self) -> dict[str, str]:
        """The roles that one column fills, where one does."""
        return {role: column for role in _SINGLES if (column := getattr(self, role))}

    @property
    def outside_state(self) -> tuple[str, ...]:
        return (*self.singles.values(), *self.action, *self.reward_inputs, *self.compare)

    @property
    def used(self) -> tuple[str, ...]:
        return (*self.outside_state, *self.state, *self.next_state)


_SINGLES = ("episode", "step", "terminated", "truncated", "propensity", "allowed", "group")


def find_roles(table: Table, settings: IngestSettings) -> Roles:
    """Every role that can be found. `require_roles` says whether that is enough."""
    roles = Roles(
        action=table.match(settings.action or (), "--action"),
        compare=table.match(settings.compare, "--compare"),
        categorical=table.match(settings.categorical, "--categorical"),
    )
    ignored = table.match(settings.ignore, "--ignore")
    for role in _SINGLES:
        name = getattr(settings, role)
        if name and (fold(name) != NO_COLUMN or table.find(name)):
            setattr(roles, role, table.require(name, f"--{role}"))
    _name_reward(table, settings, roles)
    named_state = [column for name in settings.state or () if (column := table.find(name))]
    _recognise(table, settings, roles, {*ignored, *named_state})
    _choose_state(table, settings, roles, ignored)
    used = set(roles.used)
    why = dict.fromkeys(ignored, "--ignore") | roles.unused
    roles.unused = {column: why.get(column, "") for column in table.columns if column not in used}
    return roles


def _name_reward(table: Table, settings: IngestSettings, roles: Roles) -> None:
    if settings.reward and settings.cost:
        raise InputError("Both --reward and --cost are set. Keep one: a cost is a negated reward.")
    roles.sense = "cost" if settings.cost else "reward"
    text, option = settings.cost or settings.reward, f"--{roles.sense}"
    if not text:
        return
    column = table.find(text)
    if column and text.count("-") <= column.count("-"):  # "a - b" is not the column "ab"
        roles.reward, roles.reward_inputs = column, (column,)
        return
    try:
        inputs = pl.sql_expr(text).meta.root_names()
    except pl.exceptions.PolarsError as error:
        raise InputError(
            f"{option} {text!r} is neither a column of {table.name} nor a SQL expression, such "
            f'as 3 * sold - "unit cost". The columns are: {listed(table.columns, 60)}.'
        ) from error
    roles.reward = text
    roles.reward_inputs = tuple(dict.fromkeys(table.require(name, option) for name in inputs))


def _recognise(table: Table, settings: IngestSettings, roles: Roles, taken: set[str]) -> None:
    def free(*names: str) -> str | None:
        shared = {roles.group, *roles.reward_inputs} - {roles.reward, *roles.action}
        busy = taken.union(roles.outside_state) - shared
        return next((c for name in names if (c := table.find(name)) and c not in busy), None)

    if not roles.action:
        bandit = ("itemid",) if table.find("click") else ()
        column = free(*SYNONYMS["action"], *bandit)
        prefixed = tuple(c for c in table.columns if fold(c).startswith("a:") and free(c))
        roles.action = (column,) if column else prefixed
    senses: tuple[Literal["reward", "cost"], ...] = ("reward", "cost")
    for sense in senses:
        if roles.reward is None and (column := free(*SYNONYMS[sense])):
            roles.reward, roles.reward_inputs, roles.sense = column, (column,), sense
    for role in _SINGLES:
        if getattr(settings, role) is None:
            column = free(*SYNONYMS[role])
            if role == "step" and column and fold(column) == "t" and not _counts(table, column):
                column = free(*(name for name in SYNONYMS[role] if name != "t"))
            setattr(roles, role, column)


def _counts(table: Table, column: str) -> bool:
    """Whether a column called t could be a time and not, say, a temperature."""
    if column == "t":
        return True
    return table.peers.agree("counts from", try_numbers(table[column])[0].min(), _from_0_or_1)


def _from_0_or_1(lowest: list[Any]) -> bool:
    return min((value for value in lowest if value is not None), default=0) in (0, 1)


def _next_column(table: Table, column: str) -> str | None:
    spellings = [f"next_{column}", f"{column}_next", f"{column}'", f"next:{column}"]
    if _STATE.fullmatch(fold(column)) or fold(column) == "state":
        spellings.append(f"new_{column}")
    return next((found for name in spellings if (found := table.find(name))), None)


def _choose_state(
    table: Table, settings: IngestSettings, roles: Roles, ignored: tuple[str, ...]
) -> None:
    pairs = {c: found for c in table.columns if (found := _next_column(table, c))}
    named_next = table.match(settings.next_state or (), "--next-state")
    if settings.state:
        state = table.match(settings.state, "--state")
        exact = {table.find(name) for name in settings.state}
        others = {*roles.outside_state, *pairs.values(), *named_next} - set(roles.reward_inputs)
        others |= {roles.reward or ""} | set(pairs.values())
        roles.state = tuple(
            c for c in state if c not in ignored and (c in exact or c not in others)
        )
    else:
        _guess_state(table, roles, pairs, {*ignored, *pairs.values(), *named_next})
    paired = tuple(pairs[column] for column in roles.state if column in pairs)
    if named_next and len(named_next) != len(roles.state):
        raise InputError(
            f"--next-state needs one column for each state column, in order. The state is "
            f"{listed(roles.state)}, and --next-state gives {listed(named_next)}."
        )
    if named_next and set(named_next) != set(paired):
        roles.next_state = named_next
    elif len(paired) == len(roles.state):
        roles.next_state = paired
    else:
        roles.unused |= dict.fromkeys(paired, "not every state column has a next value")


def _guess_state(table: Table, roles: Roles, pairs: dict[str, str], taken: set[str]) -> None:
    inputs = set(roles.reward_inputs) - {roles.reward}
    taken = taken | (set(roles.outside_state) - inputs) | set(roles.action)
    free = [column for column in table.columns if column not in taken]
    recognised = [column for column in free if _STATE.fullmatch(fold(column))]
    paired = [column for column in free if column in pairs]
    if recognised or (paired and not roles.episode):
        roles.state = tuple(column for column in free if column in recognised or column in pairs)
        roles.state_chosen = "recognised"
        return
    free = [column for column in free if column not in inputs or column in pairs]
    roles.unused = {column: why for column in free if (why := _why_not_state(table, table[column]))}
    roles.state = tuple(column for column in free if column not in roles.unused)
    roles.state_chosen = "remaining"


def _why_not_state(table: Table, cells: pl.Series) -> str | None:
    name = fold(cells.name)
    if name.startswith(("unnamed: ", "__index_level_")):
        return "it has no name"
    if name.startswith("m:"):
        return "metadata"
    if bare(name) in _NEVER_STATE:
        return "its name is that of another role"
    if table.peers.everywhere(("empty", cells.name), not cells.count()):
        return "it is empty"
    if cells.dtype in (pl.String, pl.Date, pl.Datetime) and kind_of(table, cells) == "time":
        return "dates do not recur"
    return None


def require_roles(table: Table, settings: IngestSettings, roles: Roles) -> None:
    """Raise, with the command to type, unless there is an action, a reward and a state."""
    found = {"action": roles.action, "reward": roles.reward, "state": roles.state}
    if missing := [role for role, column in found.items() if not column]:
        problem = f"cannot tell which column is the {' or the '.join(missing)}"
        raise ask_for(table, settings, problem, missing + ["episode", "step"] * (not roles.episode))
    if clash := set(roles.action) & {roles.reward, roles.episode, roles.step}:
        raise InputError(f"'{clash.pop()}' is the action, and cannot have a second role as well.")


def ask_for(table: Table, settings: IngestSettings, problem: str, wanted: list[str]) -> InputError:
    """The error that lists the columns and the command that names the `wanted` roles."""
    command = ["lowtail", "run", table.name if table.name != "the table" else "LOGS"]
    given = settings.model_dump(exclude_defaults=True)
    for key, value in given.items():
        text = ",".join(map(str, value)) if isinstance(value, tuple) else str(value)
        command += [f"--{key.replace('_', '-')}", text]
    command += [word for role in wanted if role not in given for word in (f"--{role}", "COLUMN")]
    return InputError(
        f"{table.name}: {problem}. Its columns are: {listed(table.columns, 60)}.\n"
        f"Put a column's name in place of each COLUMN:\n  {shlex.join(command)}"
    )

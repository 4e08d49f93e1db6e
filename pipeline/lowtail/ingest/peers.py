"""Jobs that each hold a share of the rows, and decide as if they held them all.

Code that needs a fact about a whole column calls `Peers.agree` with its own evidence. A job first
decides on that alone. `settle` then decides on the evidence of every job, and repeats the jobs
that went another way, until none did. Shares are alike, so one round is often enough.

Jobs that made the same decisions must ask the same questions, so a call to `agree` may depend on
types, settings and earlier decisions, but never on the job's own cells.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lowtail.core.transitions import Array
from lowtail.errors import InputError
from lowtail.ingest.runs import Run, save_run

Job = TypeVar("Job")
Result = TypeVar("Result")
Evidence = TypeVar("Evidence")
Decision = TypeVar("Decision")

Each = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""`each(function, jobs)` gives the results in order, as `map` does.

It may run a job in any process that sees the same files, and more than once, but no copy of a job
may outlive the results. Faults in the logs come back as results, and other errors are raised.
"""


@dataclass(frozen=True)
class Fault:
    """An input error in a form that can be merged with those of other jobs."""

    place: str
    problem: str = ""
    kind: Hashable = None  # the same for one check, whichever row fails it
    rank: tuple[Any, ...] = ()  # of faults of one kind, the lowest is shown
    rows: int = 0

    def __str__(self) -> str:
        others = f" ({self.rows:,} rows are like this)" if self.rows > 1 else ""
        return f"{self.place}{others}{self.problem}"


class _Vote(NamedTuple):
    evidence: Any
    decide: Callable[[list[Any]], Any]
    decision: Any


class Peers:
    """One job's link to the others. With no folder, the job holds every row."""

    def __init__(
        self,
        index: int = 0,
        count: int = 1,
        folder: Path | None = None,
        settled: dict[Hashable, _Vote] | None = None,
    ) -> None:
        self.index, self.count = index, count
        self.votes: dict[Hashable, _Vote] = {}
        self.checks = 0  # how far the job has come
        self.fault: Fault | None = None
        self._folder, self._settled = folder, settled or {}
        self._asked: Counter[Hashable] = Counter()

    def agree(
        self, topic: Hashable, evidence: Evidence, decide: Callable[[list[Evidence]], Decision]
    ) -> Decision:
        """What `decide` makes of every job's evidence, in the jobs' order.

        Both must be small and picklable, and evidence and decisions must compare with ==.
        """
        self.checks += 1
        if self.count == 1:
            return decide([evidence])
        key = self._key(topic)
        vote = self._settled.get(key)
        if vote is None or vote.evidence != evidence:
            vote = _Vote(evidence, decide, decide([evidence]))
        self.votes[key] = vote
        return vote.decision

    def everywhere(self, topic: Hashable, holds: object) -> bool:
        return self.agree(topic, bool(holds), all)

    def anywhere(self, topic: Hashable, holds: object) -> bool:
        return self.agree(topic, bool(holds), any)

    def before(self, topic: Hashable, value: Evidence) -> Evidence | None:
        """The value that the previous job gave, which is None for the first."""
        return self.agree(topic, (self.index, value), dict).get(self.index - 1)

    def run_of(self, values: Array) -> Run:
        """Sorted values as evidence: there are too many to send, so they wait in a file."""
        if self._folder is None or self.count == 1:
            return values
        return save_run(values, self._folder / f"run-{self.index}-{self._key('run')[1]}.npy")

    def fail(self, fault: Fault) -> InputError:
        self.fault = fault
        return InputError(str(fault))

    def _key(self, topic: Hashable) -> tuple[Hashable, int]:
        self._asked[topic] += 1
        return topic, self._asked[topic]


@dataclass(frozen=True)
class _Attempt:
    function: Callable[[Any, Peers], Any]
    job: Any
    index: int
    count: int
    folder: Path
    settled: dict[Hashable, _Vote] = field(default_factory=dict)


class _Outcome(NamedTuple):
    result: Any
    fault: Fault | None
    checks: int
    votes: dict[Hashable, _Vote]


def _attempt(attempt: _Attempt) -> _Outcome:
    peers = Peers(attempt.index, attempt.count, attempt.folder, attempt.settled)
    try:
        return _Outcome(attempt.function(attempt.job, peers), None, peers.checks, peers.votes)
    except InputError as error:
        fault = peers.fault or Fault(str(error), kind=str(error))
        return _Outcome(None, fault, peers.checks, peers.votes)


def settle(
    function: Callable[[Job, Peers], Result], jobs: Sequence[Job], each: Each, folder: Path
) -> list[Result]:
    """Each job's result under the decisions of all. Raises the fault that one job would have."""
    due = [_Attempt(function, job, index, len(jobs), folder) for index, job in enumerate(jobs)]
    attempts, outcomes = list(due), dict[int, _Outcome]()
    while due:  # every round makes at least the first open decision final
        outcomes |= zip((attempt.index for attempt in due), each(_attempt, due), strict=True)
        decisions = _decisions(list(outcomes.values()))
        due = []
        for attempt, outcome in zip(attempts, outcomes.values(), strict=True):
            if any(vote.decision != decisions[key] for key, vote in outcome.votes.items()):
                settled = {k: v._replace(decision=decisions[k]) for k, v in outcome.votes.items()}
                due.append(replace(attempt, settled=settled))
    if faults := [(o.checks, o.fault) for o in outcomes.values() if o.fault]:
        raise InputError(str(_first_fault(faults)))
    return [outcome.result for outcome in outcomes.values()]


def _decisions(outcomes: list[_Outcome]) -> dict[Hashable, Any]:
    votes = defaultdict(list)
    for outcome in outcomes:
        for key, vote in outcome.votes.items():
            votes[key].append(vote)
    return {key: cast[0].decide([vote.evidence for vote in cast]) for key, cast in votes.items()}


def _first_fault(faults: list[tuple[int, Fault]]) -> Fault:
    kind = min(faults, key=lambda pair: pair[0])[1].kind
    alike = [fault for _, fault in faults if fault.kind == kind]
    return replace(min(alike, key=lambda f: f.rank), rows=sum(fault.rows for fault in alike))

"""What a command shows. Users' text is printed as it is, never as markup."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any, Self

from rich import box
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from lowtail.report.wording import figure, headline
from lowtail.stages.pipeline import Listener, Result
from lowtail.store.records import STAGES, StageRecord


class Display(Listener):
    """A spinner for the stage in hand, and each stage's notes as it ends."""

    def __init__(self, notes: bool = True) -> None:
        self.console = Console(markup=False, highlight=False, emoji=False)
        self._status = self.console.status("", refresh_per_second=4)
        self._notes, self._stage = notes, ""

    def __enter__(self) -> Self:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def started(self, stage: str) -> None:
        self._stage = stage
        self._status.update(Text(stage))

    def progressed(self, done: int, total: int) -> None:
        self._status.update(Text(f"{self._stage}: {done} of {total} done"))

    def finished(self, record: StageRecord, skipped: bool) -> None:
        outcome = "up to date" if skipped else f"{record.seconds:.1f} s"
        self.console.print(Text.assemble((f"{record.stage:<10}", "bold"), (outcome, "dim")))
        for note in record.notes if self._notes and not skipped else ():
            self.console.print(Padding(Text(note), (0, 0, 0, 2), expand=False))

    def warn(self, message: str) -> None:
        Console(stderr=True, soft_wrap=True).print(Text(f"Warning: {message}", "yellow"))

    def summary(self, summary: dict[str, Any]) -> None:
        """The policies side by side, and the verdict."""
        tail = f"CVaR at {summary['objective']['tau']:g} (95% interval)"
        played = any("rollouts" in entry for entry in summary["policies"].values())
        headings = ["policy", tail, "mean", "verdict"] + ["CVaR in rollouts"] * played
        table = Table(*headings, box=box.SIMPLE_HEAD)
        for name, entry in summary["policies"].items():
            cells = (
                name,
                figure(entry["cvar"]),
                figure(entry["mean"], False),
                entry.get("verdict", ""),
                *([figure(entry["rollouts"]["cvar"])] if "rollouts" in entry else []),
            )
            table.add_row(
                *map(Text, cells), style="bold" if name == summary["recommended"] else None
            )
        self.console.print(table)
        self.console.print(Text(headline(summary), "bold"))
        self.console.print(summary["policies"]["rep-lcb"]["reason"])

    def conclude(self, result: Result) -> None:
        """The verdict if there is one, and the next command to type."""
        if result.recommended is not None:
            self.summary(result.summary)
        folder = shlex.quote(str(result.path))
        waiting = [stage for stage in STAGES if stage not in result.summary["seconds"]]
        lines = (
            [f"Next: lowtail {waiting[0]} {folder}"]
            if waiting
            else self._done(result.report, folder)
        )
        self.console.print("\n" + "\n".join(lines), soft_wrap=True)

    @staticmethod
    def _done(report: Path, folder: str) -> list[str]:
        return [f"Report: {report}", f"Next:   lowtail ui {folder}"]

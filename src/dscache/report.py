"""What happened to a step and why. Every display is drawn from reports."""

from __future__ import annotations

import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

Status = Literal["hit", "partial", "miss"]
STOPPED = "computed before it stopped"
SHOWN = 5  # A verdict lists this many changes and failures, and counts the rest.


@dataclass(frozen=True)
class Change:
    """One reason why calls had to be computed.

    `kind` is "function", "class", "value", "library", "option", "file", "env" or "input". `detail` is a source diff
    or a sentence, `route` leads from the step's function to the part, and `where` is a file and line.
    """

    kind: str
    name: str
    detail: str
    route: tuple[str, ...] = ()
    where: str = ""
    verb: str = "changed"

    @property
    def headline(self) -> str:
        if self.kind == "input":
            return self.detail
        return f"{self.name} {self.verb}" + (f" ({self.where})" if self.where else "")


@dataclass(frozen=True)
class Failure:
    """An input row that `on_error="skip"` dropped. `split` is set for a `DatasetDict`."""

    row: int
    error: str
    split: str | None = None

    def __str__(self) -> str:
        return f"row {self.row}{f' of {self.split}' if self.split else ''}: {self.error}"


@dataclass(frozen=True)
class Report:
    """The outcome of one step. `str(report)` is its verdict.

    >>> report = dscache.history()[-1]
    >>> report.status, report.rows_reused, report.rows_computed
    ('partial', 3000, 30)
    """

    name: str
    status: Status
    rows_reused: int = 0
    rows_computed: int = 0
    failures: tuple[Failure, ...] = ()
    seconds: float = 0.0
    seconds_saved: float = 0.0
    changes: tuple[Change, ...] = ()
    notes: tuple[str, ...] = ()
    action: str = "computed"  # Or "written", "would be computed", or STOPPED.
    rows_left: int = 0  # Not reached, because the step stopped.
    reason: str = ""  # Why there was work although nothing changed, such as "first run".

    @property
    def stopped(self) -> bool:
        return self.action == STOPPED

    @property
    def summary(self) -> str:
        """The verdict's first line, after the name and the status."""
        if self.status == "hit":
            saved = f", saved {duration(self.seconds_saved)}" if self.seconds_saved >= 0.001 else ""
            return f"{plural(self.rows_reused, 'row')} reused{saved}"
        total = self.rows_reused + self.rows_computed + len(self.failures) + self.rows_left
        share = f"{self.rows_computed:,} of " if self.rows_computed != total else ""
        took = f" in {duration(self.seconds)}" if self.action in ("computed", "written") else ""
        failed = f", {len(self.failures):,} failed" if self.failures else ""
        more = f" and {len(self.changes) - 1} more" if len(self.changes) > 1 else ""
        why = "; ".join(filter(None, [self.changes[0].headline + more if self.changes else "", self.reason]))
        return f"{share}{plural(total, 'row')} {self.action}{took}{failed}{': ' * bool(why)}{why}"

    def __str__(self) -> str:
        lines: list[str] = []
        for change in self.changes[:SHOWN]:
            via = [f"via {' -> '.join(change.route)}"] * (len(change.route) > 2)
            if len(self.changes) > 1 and change.kind == "option" and len(change.detail.splitlines()) == 1:
                lines.append(f"{change.headline}: {change.detail}")
                continue
            lines += [change.headline] * (len(self.changes) > 1) + via
            lines += [change.detail] * (change.kind != "input" and bool(change.detail))
        lines += _rest(len(self.changes), "change")
        lines += [*map(str, self.failures[:SHOWN]), *_rest(len(self.failures), "failure")]
        lines += [f"note: {note}" for note in self.notes]
        head = f"{self.name}  {self.status:<8}  {self.summary}"
        return "\n".join([head, *(textwrap.indent(line, "    ") for line in lines)])

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Report:
        nested: dict[str, Any] = {
            "failures": tuple(Failure(**failure) for failure in data["failures"]),
            "changes": tuple(Change(**{**change, "route": tuple(change["route"])}) for change in data["changes"]),
            "notes": tuple(data["notes"]),
        }
        return cls(**{**data, **nested})


def _rest(count: int, noun: str) -> list[str]:
    return [f"and {plural(count - SHOWN, f'more {noun}')}"] if count > SHOWN else []


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{max(1, round(seconds * 1000))} ms"
    if seconds < 9.95:
        return f"{round(seconds, 1):g} s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60} h {minutes % 60} min"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} TB"


def ago(seconds: float) -> str:
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{plural(int(seconds // length), unit)} ago"
    return "just now"

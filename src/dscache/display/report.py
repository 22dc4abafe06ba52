"""The report of what happened to a step and why, and the wording of counts, times and sizes in every display."""

from __future__ import annotations

import os
import re
import textwrap
from dataclasses import asdict, dataclass
from typing import Any, Literal

Status = Literal["hit", "partial", "miss"]
STOPPED = "computed before it stopped"
PREVIEWED = "computed for a preview"
FORECAST = "not read yet"  # Of a stream, whose rows are not known before a pass.
LOADED = "loaded"  # By `from_folder`, whose rows are files.
STEPS_REUSED = "steps reused"  # In the one line for a library's hits, whose rows are steps.
SHOWN = 5  # A verdict lists this many changes and failures, and counts the rest.
# Control codes other than tab and newline, marks that reverse the text after them, and halves of characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Change:
    """One reason why calls had to be computed.

    `kind` is "function", "class", "value", "library", "option", "file", "env", "column" or "input". `detail` is a
    diff or a sentence, `route` leads from the step's function to the part, and `where` is a file and line.
    """

    kind: str
    name: str
    detail: str
    route: tuple[str, ...] = ()
    where: str = ""
    verb: str = "changed"
    is_private: bool = False  # The detail quotes a file, so it is shown and never stored.

    @property
    def headline(self) -> str:
        if self.kind == "input":
            return self.detail
        return f"{self.name} {self.verb}" + (f" ({self.where})" if self.where else "")

    @property
    def is_one_line(self) -> bool:
        """Whether this is an option whose values follow its name on one line."""
        return self.kind == "option" and "\n" not in self.detail

    @property
    def with_value(self) -> str:
        """The headline, followed by the values where `is_one_line`."""
        return f"{self.headline}: {self.detail}" if self.is_one_line and self.detail else self.headline

    def lines(self, *, headline: bool) -> list[str]:
        """The lines that a verdict shows for this change. `headline` is False where the summary has it already."""
        if self.is_one_line and headline:
            return [self.with_value]
        lines = [self.headline] if headline else []
        if len(self.route) > 2:
            lines.append(f"via {' -> '.join(self.route)}")
        if self.detail and self.kind != "input":
            lines.append(self.detail)
        return lines


@dataclass(frozen=True)
class Failure:
    """An input row that `on_error="skip"` dropped. `split` is set for a `DatasetDict`."""

    row: int
    error: str
    split: str | None = None
    path: str | None = None  # The file that the row names, if any.

    def __str__(self) -> str:
        path = self.path or ""
        is_named = os.path.basename(path) in self.error
        file = "" if is_named else f" ({one_line(path.removeprefix(os.getcwd() + os.sep))})"
        return printable(f"row {self.row}{f' of {self.split}' if self.split else ''}{file}: {self.error}")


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
    accept_token: str | None = None  # Set if an earlier version of the step has rows that this one lacks.
    rows_changed: int | None = None  # After an edit: the rows whose result differs from the version before.
    effect: str | None = None  # After an edit: a sentence about those rows, with the command that shows them.

    @property
    def stopped(self) -> bool:
        return self.action == STOPPED

    @property
    def summary(self) -> str:
        """The verdict's first line, after the name and the status."""
        if self.action == LOADED:
            return f"{plural(self.rows_reused + self.rows_computed, 'file')} loaded: {self.reason}"
        if self.status == "hit":
            saved = f", saved {duration(self.seconds_saved)}" if self.seconds_saved >= 0.001 else ""
            return f"{plural(self.rows_reused, 'step' if self.action == STEPS_REUSED else 'row')} reused{saved}"
        total = self.rows_reused + self.rows_computed + len(self.failures) + self.rows_left
        share = f"{self.rows_computed:,} of " if self.rows_computed != total else ""
        took = f" in {duration(self.seconds)}" if self.action in ("computed", "written") else ""
        failed = f", {len(self.failures):,} failed" if self.failures else ""
        more = f" and {len(self.changes) - 1} more" if len(self.changes) > 1 else ""
        why = "; ".join(filter(None, [self.changes[0].headline + more if self.changes else "", self.reason]))
        work = f"{share}{plural(total, 'row')} {self.action}{took}{failed}"
        if self.action == FORECAST:
            work = "the stream's new rows would be computed"
        return f"{work}: {why}" if why else work

    def __str__(self) -> str:
        lines = [line for change in self.changes[:SHOWN] for line in change.lines(headline=len(self.changes) > 1)]
        lines += _rest(len(self.changes), "change")
        lines += [self.effect] if self.effect else []
        lines += [*map(str, self.failures[:SHOWN]), *_rest(len(self.failures), "failure")]
        lines += [f"note: {note}" for note in self.notes]
        head = one_line(f"{self.name}  {self.status:<8}  {self.summary}")
        return "\n".join([head, *(textwrap.indent(printable(line), "    ") for line in lines)])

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


def printable(text: str) -> str:
    """Spell out the control codes in a text, so that it cannot drive a terminal. Every display goes through this."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    """Make a text `printable` and put it on one line, for a name or a cell of a table."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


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

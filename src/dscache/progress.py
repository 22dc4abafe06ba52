"""Keeps the progress of running steps and the reports of finished ones, and shows them on standard error unless a
notebook takes over.
"""

from __future__ import annotations

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, Protocol

from dscache.display.report import STEPS_REUSED, Report, duration, one_line, printable, size
from dscache.keys import Recipe
from dscache.store.cache import Cache
from dscache.store.finished import LastRuns
from dscache.store.format import StepName

QUIET_SECONDS = 0.2  # Between updates, and before the first.


@dataclass(frozen=True, eq=False)
class Run:
    """A finished step's report, with the facts that the panel needs to draw it and link it to other steps."""

    report: Report
    recipe: Recipe | None = None
    cache: Cache | None = None
    step: StepName | None = None
    size: int = 0
    last_runs: LastRuns | None = None  # Its result, and the one before.
    inputs: tuple[str, ...] = ()  # The fingerprints of the splits that went in and came out: the pipeline's edges.
    outputs: tuple[str, ...] = ()
    rows_in: int | None = None
    rows_out: int | None = None
    input_files: tuple[str, ...] = ()  # What those splits map, which outlasts a stock step such as `shuffle`.
    output_files: tuple[str, ...] = ()
    input_columns: frozenset[str] = frozenset()
    new_columns: frozenset[str] = frozenset()


class Display(Protocol):
    """Shows one step's progress, and then its verdict."""

    def update(self, progress: Progress) -> None: ...
    def finish(self, report: Report | None) -> None: ...
    def clear(self) -> None: ...


@dataclass(eq=False)
class Progress:
    """The counts and notes of a running step. As a context manager, it makes sure that its bar goes away."""

    name: str
    total: int | None = None
    reused: int = 0
    done: int = 0
    failed: int = 0
    written: int = 0
    total_bytes: int | None = None
    activity: str = ""  # What it does other than computing, such as a download.
    is_lazy: bool = False  # It is a pass over a stream, which may wait for its consumer from cell to cell.
    why: str = ""  # Why a pass over a stream computes. It may run for hours before its verdict.
    notes: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)
    owner: str | None = None  # For a library's step: the class or function with whose other hits it shares a line.

    def __enter__(self) -> Progress:
        hits.show(unless=self.owner)
        self._display, self._shown = new_display(), self.started
        running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.finish(None)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def summary(self) -> str:
        seen, seconds = self.reused + self.done + self.failed, self.seconds
        parts = [f"{seen:,} of {self.total:,} rows" if self.total is not None else f"{seen:,} rows"]
        if self.failed:
            parts.append(f"{self.failed:,} failed")
        if self.activity:
            return ", ".join([*parts, self.activity])
        if self.written:
            parts += [size(self.written), f"{size(self.written / seconds)}/s"]
        elif self.done:
            parts.append(f"{self.done / seconds:,.{0 if self.done > 10 * seconds else 2}f} rows/s")
        if self.total_bytes and self.written:
            parts.append(f"{duration(seconds * max(self.total_bytes / self.written - 1, 0))} left")
        elif self.total and self.done:
            parts.append(f"{duration(seconds * (self.total - seen) / (self.done + self.failed))} left")
        return ", ".join(parts) + (f": {self.why}" if self.why else "")

    def advance(self, done: int = 0, failed: int = 0, written: int = 0) -> None:
        self.done, self.failed, self.written = self.done + done, self.failed + failed, self.written + written
        if time.perf_counter() - self._shown > QUIET_SECONDS:
            self._show()

    def note(self, text: str, *, urgent: bool = False) -> None:
        if text not in self.notes:
            self.notes.append(text)
            if urgent:
                self._show()

    def revise_note(self, old: str, new: str, *, urgent: bool = False) -> str:
        """Replace the note `old` by `new`, and return `new`.

        An empty `old` adds a note, and an empty `new` removes one.
        """
        if old in self.notes:
            self.notes[:] = filter(None, (new if note == old else note for note in self.notes))
        elif new:
            self.note(new, urgent=urgent)
        return new

    def _show(self) -> None:
        self._shown = time.perf_counter()
        self._display.update(self)
        notify()

    def finish(self, run: Run | None, *, keep: bool = True) -> None:
        if self in running:
            running.remove(self)
            if run and keep:
                runs.append(run)
            if run and self.owner and run.report.status == "hit":
                self._display.clear()
                hits.hold(self.owner, run.report)
            else:
                self._display.finish(run.report if run else None)
            hits.show_unless_more_follow()
            notify()


class _NoTracing:
    """A trace function for a frame that traces nothing."""

    def __call__(self, *_: object) -> None:
        return None


class HeldHits:
    """Holds back the hits of a library's steps, and shows them as one line when the call into the library returns."""

    def __init__(self) -> None:
        self._owner, self._reports, self._process = "", list[Report](), 0
        self._calls = weakref.WeakSet[_NoTracing]()  # One for each call into a library that has not returned.
        atexit.register(self.show)

    def hold(self, owner: str, report: Report) -> None:
        self.show(unless=owner)
        self._owner, self._process = owner, os.getpid()
        self._reports.append(report)

    def show_unless_more_follow(self) -> None:
        """Show the held hits if no call into a library is under way, and no pass over one of its streams."""
        if not self._calls and all(other.owner != self._owner for other in running):
            self.show()

    def show_after(self, frame: FrameType) -> None:
        """Show the held hits once a frame ends.

        A frame owns its trace function, so the end of an idle one tells that. Under a debugger, which has its own,
        each hit is shown at once.
        """
        if frame.f_trace is None and sys.gettrace() is None:
            frame.f_trace = idle = _NoTracing()
            self._calls.add(idle)
            weakref.finalize(idle, self.show)

    def show(self, *, unless: str | None = None) -> None:
        """Show the held hits now, unless they are those of the given owner."""
        if not self._reports or self._owner == unless:
            return
        reports, self._reports = self._reports, []
        if self._process == os.getpid():  # A forked worker has a copy of them.
            new_display().finish(reports[0] if len(reports) == 1 else _as_one(self._owner, reports))


def _as_one(owner: str, reports: list[Report]) -> Report:
    notes = tuple(dict.fromkeys(note for report in reports for note in report.notes))
    saved = sum(report.seconds_saved for report in reports)
    return Report(owner, "hit", len(reports), seconds_saved=saved, notes=notes, action=STEPS_REUSED)


def bars_enabled() -> bool:
    from datasets.utils import are_progress_bars_disabled

    return not are_progress_bars_disabled()


class TextDisplay:
    """Shows a progress bar on standard error, and then the verdict."""

    def __init__(self, write: Callable[[str], object] | None = None) -> None:
        self._write = write or (lambda text: print(text, file=sys.stderr, flush=True))
        self._bar: Any = None
        self._noted = 0
        self._said: set[str] = set()  # A pass over a stream may end right after its note, which is then not repeated.

    def update(self, progress: Progress) -> None:
        from tqdm import tqdm

        for note in progress.notes[self._noted :]:
            tqdm.write(printable(f"{progress.name}: {note}"), file=sys.stderr)
        self._noted = len(progress.notes)
        self._said.update(progress.notes if progress.is_lazy else ())
        if self._bar is None and bars_enabled():
            layout = "{desc} {unit}" if progress.total is None else "{desc} {bar:20} {unit}"
            self._bar = tqdm(desc=one_line(progress.name), leave=False, bar_format=layout, total=1, unit="")
        if self._bar is not None:
            self._bar.n = (progress.reused + progress.done + progress.failed) / progress.total if progress.total else 0
            self._bar.unit = one_line(progress.summary)  # tqdm would put a comma before a postfix.
            self._bar.refresh()

    def finish(self, report: Report | None) -> None:
        if self._bar is not None:
            self._bar.close()
        if report:
            self._write(str(replace(report, notes=tuple(note for note in report.notes if note not in self._said))))

    def clear(self) -> None:
        self.finish(None)


class VerdictOnly(TextDisplay):
    """Shows no bar, since those of several worker processes would overwrite each other."""

    def update(self, progress: Progress) -> None:
        pass


new_display: Callable[[], Display] = TextDisplay
hits = HeldHits()
runs: list[Run] = []
running: list[Progress] = []
watchers: list[Callable[[], None]] = []


def notify() -> None:
    for watcher in list(watchers):
        watcher()


def history() -> list[Report]:
    """The reports of this process's steps, oldest first.

    >>> dscache.history()[-1].status
    'hit'
    """
    return [run.report for run in runs]

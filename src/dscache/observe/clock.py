"""Records a read of today's date when a template or dateutil looks at it, which the function's code does not show."""

from __future__ import annotations

from datetime import date
from typing import Any

from dscache.display.report import Change
from dscache.observe import reads, wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import before
from dscache.observe.recorder import Recorder

CLOCK = "clock"  # The kind of read, and the name that `ignore=` takes.
TODAY = "today's date"
NOTE = f"""The function works from {TODAY}, so the date counts and the step computes again on another day. \
To leave it out: --ignore clock (ignore=["clock"])."""
_IN_TEMPLATES = {"strftime_now", "now", "today", "utcnow"}


def _called_by_template(recorder: Recorder, _: Callers, _context: Any, function: Any, /, *__: Any, **___: Any) -> None:
    if function.__name__ in _IN_TEMPLATES:
        recorder.read(CLOCK, CLOCK)


def _date_completed(recorder: Recorder, _: Callers, _parser: Any, parts: Any, default: Any) -> None:
    """Record the date if dateutil takes from today what a text such as "March 3" leaves out."""
    if None in (parts.year, parts.month, parts.day) and default.date() == date.today():
        recorder.read(CLOCK, CLOCK)


reads.register(CLOCK, lambda _: str(date.today()), lambda read: Change("value", TODAY, f"it was {read.digest}"))

WRAPPERS = {
    "jinja2.runtime": lambda module: wrappers.wrap(module, "Context.call", before(_called_by_template)),
    "dateutil.parser": lambda module: wrappers.wrap(module, "parser._build_naive", before(_date_completed)),
}

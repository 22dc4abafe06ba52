"""Decides when the rows of another version are refused, as they are under `accept` after a change that is not harmless.

`stored_rows.py` and `overlap.py` only gather the evidence.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

from dscache.observe.reads import shown
from dscache.run.checks.stored_rows import COUNT, Recheck
from dscache.run.context import Context
from dscache.tables import hf, widen

Overlap = Callable[[Collection[str]], str | None]  # Where two versions' stored rows differ, outside some columns.


def refusal(context: Context, checked: Recheck, overlap: Overlap = lambda _: None) -> str | None:
    """Why the stored rows cannot stand for today's, or None if they can.

    They are refused for a new file that each row reads, for other columns or types, and for other values: in the calls
    that were made again, or in rows that both versions have stored. Timestamps are excused, and so are the columns in
    which the function differs from itself.
    """
    if checked.new_file:  # The stored rows cannot be made to depend on such files.
        return f"each row now uses a file of its own, such as {shown(checked.new_file)}"

    def difference(varying: set[str]) -> str | None:
        excused = {str(context.step.options.row_index), *context.capture.clock.stamped, *varying}
        columns = {*excused, *(name.partition(".")[0] for name in excused)}
        return _other_columns(*checked.types, varying) or checked.difference(varying) or overlap(columns)

    if not difference(set()):
        return None
    if COUNT not in (varying := checked.varying()) and (problem := difference(varying)):
        return problem
    context.note("The function samples, so the stored rows could not be checked in the columns that vary.")
    return None


def _other_columns(before: dict[str, hf.Feature], now: dict[str, hf.Feature], varying: set[str]) -> str | None:
    if any(it.get(name) == widen.NULL for it in (before, now) for name in varying):  # By chance, no draw had a value.
        return None
    for name in before | now:
        if name not in before or name not in now:
            return f"the column {name!r} is {'new' if name in now else 'gone'}"
        if before[name] != now[name]:
            return f"the column {name!r} has the type {before[name]} before and {now[name]} now"
    return None

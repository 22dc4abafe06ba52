"""The stages that can spare a step some calls, in the order in which they are tried."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from dscache.run.borrow import accept, batches, equivalent, previous
from dscache.run.borrow.donor import take_rows
from dscache.run.checks.per_row import check_rows
from dscache.run.context import Context
from dscache.run.download import download_missing
from dscache.run.loop import Stage


def ways_to_reuse(context: Context) -> Iterator[Stage]:
    """The remote comes first, and then the other versions of the step. Each is sought only when its turn comes."""
    mode = context.mode
    context.note_canonical()
    if not context.state():
        yield partial(download_missing, context)
    if context.state():  # The remote may have just told of it.
        return
    yield from (partial(take_rows, context, donor) for donor in equivalent.donors(context))
    yield from (partial(take_rows, context, donor) for donor in previous.donors(context))
    of_batches = list(batches.donors(context)) if mode.borrows else []  # This hashes the function, so before any call.
    if mode.calls:
        yield partial(check_rows, context)
    yield from (partial(take_rows, context, donor) for donor in of_batches)
    if mode.borrows and mode.accepts:
        yield from (partial(take_rows, context, donor) for donor in accept.donors(context))

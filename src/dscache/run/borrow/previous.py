"""`reuse_previous`: the rows that a crashed run of earlier code had finished serve for as long as the flag is given."""

from __future__ import annotations

from collections.abc import Iterator

from dscache.display.report import plural
from dscache.plan import Plan
from dscache.run.borrow.donor import Donor
from dscache.run.context import Context
from dscache.run.download import chunks_to_borrow
from dscache.run.history import History
from dscache.store import chunks


def donors(context: Context) -> Iterator[Donor]:
    if context.step.options.reuse_previous:
        crashed = context.history.unfinished()
        yield Donor([chunk for version in crashed for chunk in chunks_to_borrow(context, version.key)], _note)


def _note(rows: int) -> str:
    if rows:
        return (
            f"{plural(rows, 'row')} came from an unfinished run of earlier code. They are served only while "
            "--reuse-previous (reuse_previous=True) is given."
        )
    return (
        "--reuse-previous (reuse_previous=True) found no rows to keep. It takes only those of a run that stopped "
        "early, with the same options. After one that finished or skipped rows, --accept carries them over."
    )


def suggestion(history: History, plan: Plan) -> str:
    """Advice to add the flag, if the step starts from nothing although a crashed run has left rows."""
    starts_over = plan.is_empty and not history.step.options.reuse_previous
    if starts_over and any(map(chunks.manifests, history.unfinished())):
        return (
            "The last run stopped early. If the change only fixes that, --reuse-previous (reuse_previous=True) "
            "keeps the rows that it had done."
        )
    return ""

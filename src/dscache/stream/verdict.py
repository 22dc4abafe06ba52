"""Says why a pass over a stream had to compute, and makes its report."""

from __future__ import annotations

from dataclasses import replace

from dscache import keys
from dscache.display.report import FORECAST, Report, duration, plural
from dscache.run import file_texts
from dscache.run.borrow.accept import WORTH_A_LINE_SECONDS, token_of
from dscache.run.context import Context
from dscache.run.verdicts import Why, work_report
from dscache.store import chunks
from dscache.stream.stored import StoredCalls

NOT_CACHED = "not cached"


def explain(context: Context, stored: StoredCalls | None, rows: int) -> Why:
    """Why a pass lacks a call, after `rows` rows that it had."""
    history, key = context.history, context.version.key
    last, own = next(iter(history.records), None), history.own
    function = context.step.function
    changes = list(dict.fromkeys(file_texts.change_of(read, function) for read in (stored.broken if stored else ())))
    token = None
    if last and last.key != key and not (stored and stored.chunks) and (before := history.recipe_of(last)):
        changes = file_texts.with_dependencies(keys.compare(before, context.capture.recipe), before, function) + changes
        token = (
            _offer_to_accept(context, last.key)
            if any(it.text for it in before.ingredients if it.name == "stream")
            else None
        )
    if changes or context.mode.reason:
        return Why(tuple(changes), context.mode.reason, token)
    if not (stored and stored.chunks):
        return Why(reason="first run" if not own else "the cache has no calls of the last run")
    if own and not own.finished:
        return Why(reason="the last run stopped early")
    if own and own.report.failures:
        return Why(reason="trying the failed rows again")
    went_further = rows and (not own or rows >= own.rows)
    return Why(reason="the stream went further than before" if went_further else "the stream has new or changed rows")


def _offer_to_accept(context: Context, key: str) -> str | None:
    """The token that would carry another version's rows over. A note suggests it if they took long."""
    earlier, token = context.version.cache.version(key), token_of(key, context.version.key)
    theirs = [] if earlier.state() or context.mode.replaces else chunks.read_chunks(earlier)
    if (seconds := sum(chunk.seconds for chunk in theirs)) >= WORTH_A_LINE_SECONDS:
        context.note(f"The last version's rows took {duration(seconds)}. If this change is harmless: --accept {token}")
    return token if theirs else None


def forecast(context: Context, stored: StoredCalls | None, rows: int = 0) -> Report:
    """The report of a pass that may not call the function. Only the stream itself knows which rows are to come."""
    calls = sum(chunk.rows for chunk in stored.chunks) if stored else 0
    why = explain(context, stored, rows)
    context.note(f"The cache has {plural(calls, 'call')} of this step. Any other row of the stream would be computed.")
    report = work_report(context.progress, why, rows, 0, 0.0)
    if calls and not rows and not context.mode.reason and not why.changes:
        report = replace(report, status="partial", reason="")
    return replace(report, action=FORECAST)

"""Looking in the remote for the calls that a step lacks, and downloading the chunks that hold them."""

from __future__ import annotations

import time
from collections.abc import Callable

from dscache.display.report import plural, size
from dscache.options import DRY_RUN
from dscache.plan import Plan, match
from dscache.run.context import Context
from dscache.run.stored import serving, usable_chunks
from dscache.step.sources.spans import Spans
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.remote import download, outline
from dscache.store.remote.version import RemoteVersion

ROUNDS = 4  # A chunk may vanish because its writer has merged it into another, which a new listing then shows.
Form = Callable[[list[Chunk]], list[Chunk]]


class StateLearnt(Exception):
    """The remote says that the function changes what it captured, so the step must be planned anew."""


def with_remote(context: Context, plan: Plan) -> Plan:
    """The plan with the calls that the remote has too. Unless it is only a forecast, their chunks are local by then."""
    version = context.version
    if not len(plan.missing) or not (there := context.exchange.look(version.key)):
        return plan
    if there.is_stateful:
        _learn_state(context, there)
        return match(context.step, [])
    facts = version.refreshing_since(), version.row_check()
    forecast, arrived = _bring(context, version)
    if forecast:
        plan, arrived = forecast, [chunk for chunk in forecast.chunks if not chunk.has_outputs]
    elif arrived or facts != (version.refreshing_since(), version.row_check()):
        stored = usable_chunks(context, version)
        stored = refreshes.done_so_far(version, stored) if _is_refresh(context) else stored
        plan = match(context.step, stored, version=version)
    stems = {chunk.stem for chunk in arrived}
    if stems and (rows := plan.rows_from([chunk for chunk in plan.chunks if chunk.stem in stems])):
        context.note(f"{plural(rows, 'row')} {'would come' if forecast else 'came'} from the remote {there.remote}.")
    if (lost := context.exchange.lost) and len(plan.missing):
        context.note(f"{plural(len(lost), 'chunk')} in the remote could not be used: damaged, or removed just now.")
    return plan


def _is_refresh(context: Context) -> bool:
    return context.step.options.mode == "refresh"


def earlier_chunks(context: Context, key: str, *, to_use: bool, form: Form = list) -> list[Chunk]:
    """Of another version. Those that are only looked at are outlines if the remote alone has that version.

    `form` gives chunks as they would serve today's step, which decides the ones to download.
    """
    version = context.version.cache.version(key)
    if to_use and not context.read_only:
        _bring(context, version, form=form)
    elif (to_use or not version.exists()) and (there := context.exchange.look(key)) and not there.is_stateful:
        with context.exchange.reading():
            return _offer(context, there, version)[0]
    return usable_chunks(context, version)


def chunks_for(context: Context, forecast: Plan, calls: Spans) -> list[Chunk]:
    """The chunks of a forecast that are here, after those for a few of its calls have been downloaded."""
    here = [chunk for chunk in forecast.chunks if chunk.has_outputs]
    if len(here) == len(forecast.chunks):
        return here
    _bring(context, context.version, calls)
    return usable_chunks(context, context.version) + [it for it in here if it.folder != context.version.chunks]


def begin_refresh(context: Context) -> None:
    """Have the refresh count as later than all that the remote has, whatever the clocks of other machines say."""
    version, there = context.version, context.exchange.look(context.version.key)
    if there and there.stems:
        latest = max(run.started for run in there.runs | chunks.runs(version))
        since = version.refreshing_since() or max(time.time_ns(), latest + 1)
        version.mark_refreshing(since, replaces_remote=any(run.started < since for run in there.runs))


def _learn_state(context: Context, there: RemoteVersion) -> None:
    if not context.read_only and not context.version.state():
        context.create_version()
        download.adopt_facts(there, context.version)
        raise StateLearnt


def _bring(
    context: Context, version: Version, calls: Spans | None = None, form: Form = list
) -> tuple[Plan | None, list[Chunk]]:
    """Download the chunks that the step can use, and return them. Or, for a forecast, only the plan with them."""
    exchange, arrived = context.exchange, list[Chunk]()
    with exchange.reading():
        for attempt in range(ROUNDS):
            lost_before = len(exchange.lost)
            if not (there := exchange.look(version.key, again=attempt > 0)) or there.is_stateful:
                break
            candidates, offered = _offer(context, there, version)
            plan = match(context.step, form(candidates), calls) if offered else None
            if calls is None and _is_forecast(context, version, plan):
                return plan, []
            used = {chunk.path.stem for chunk in plan.used_chunks()} if plan else set()
            _download(context, there, version, offered, used, arrived)
            if len(exchange.lost) == lost_before:
                break
    return None, arrived


def _offer(context: Context, there: RemoteVersion, version: Version) -> tuple[list[Chunk], list[Chunk]]:
    """All chunks that may serve, in the order in which they are used, and the outlines among them."""
    if version.exists():
        context.lease(version)
    stored = chunks.load_chunks(version)[0]
    offered, lost = outline.fetch_others(there, stored, but=context.exchange.lost, discard=not context.read_only)
    context.exchange.lost |= lost
    finished = max(there.last_finished, refreshes.last_finished(version))
    unfinished = [run.started for run in there.runs if run.is_refresh and run.started > finished]
    if unfinished and not _is_refresh(context) and min(there.runs).started < min(unfinished):
        # Only a machine that runs that refresh to its end may take it for finished.
        offered = [chunk for chunk in offered if not chunk.run.is_refresh or chunk.run.started <= finished]
    check = version.row_check() or outline.outline_of(there.remote, there.key).row_check()

    def turn(chunk: Chunk) -> tuple[int, bool, int]:
        """Among ordinary runs, a chunk that is here already saves a download."""
        rank, age = chunks.precedence(chunk.run, finished + 1)
        return rank, not chunk.run.is_refresh and not chunk.has_outputs, age

    candidates = serving(context, sorted(stored + offered, key=turn), finished, check)
    if version == context.version and _is_refresh(context):
        candidates = [chunk for chunk in candidates if chunk.run.is_refresh and chunk.run.started > finished]
    return candidates, offered


def _is_forecast(context: Context, version: Version, plan: Plan | None) -> bool:
    """A preview needs only a few of the rows, and a step that may not compute has no use for a part of them."""
    options = context.step.options
    if context.read_only or version != context.version:
        return context.read_only
    is_incomplete = plan is not None and len(plan.missing) > 0 and not options.reuse_previous
    return bool(options.preview and plan) or (options.mode in ("cached-only", DRY_RUN) and is_incomplete)


def _download(
    context: Context, there: RemoteVersion, version: Version, offered: list[Chunk], used: set[str], arrived: list[Chunk]
) -> None:
    """Adds to `arrived` one by one, since those count also if the remote then fails."""
    progress, stored = context.progress, chunks.load_chunks(version)[0]
    finished = max(there.last_finished, refreshes.last_finished(version))
    wanted = download.with_replacements([chunk for chunk in offered if chunk.stem in used], offered, stored, finished)
    total, done = sum(chunk.size for chunk in wanted), 0

    def show(chunk: Chunk | None = None) -> None:
        nonlocal done
        if chunk:
            arrived.append(chunk)
            done += chunk.size
        progress.reused = (progress.total or 0) * done // max(total, 1)
        progress.activity = f"{size(done)} of {size(total)} downloaded"
        progress.advance()

    if version == context.version:
        context.create_version()
    elif wanted:
        context.lease(version)
    else:
        return
    download.adopt_facts(there, version)
    try:
        show()
        context.exchange.lost.update(download.download(there, version, wanted, show))
    finally:
        progress.reused = 0

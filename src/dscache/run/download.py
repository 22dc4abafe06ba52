"""The stage that looks in the remote for the calls that a step lacks, and downloads the chunks that hold them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from dscache.display.report import plural, size
from dscache.plan import Plan, match
from dscache.run.candidates import PLAN_AGAIN, Extra, Offer
from dscache.run.context import Context
from dscache.step.sources.spans import Spans
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.remote import download, outline
from dscache.store.remote.version import RemoteVersion

ROUNDS = 4  # A chunk may vanish because its writer has merged it into another, which a new listing then shows.
Adapt = Callable[[list[Chunk]], list[Chunk]]  # Turns the chunks of another version into ones that can serve this step.


@dataclass
class _Fetched:
    """What came of looking in the remote."""

    plan: Plan | None = None  # With the remote's chunks, if it has any that this machine lacked.
    left_there: Offer | None = None  # Set if they were not downloaded.
    arrived: set[str] = field(default_factory=set)  # The stems of those that were.


def download_missing(context: Context, _: Plan, wanted: Spans | None = None) -> Extra | None:
    """Bring the remote's rows for the `wanted` calls, or for all if the mode allows. Otherwise only count them."""
    version, sync = context.version, context.sync
    if not (there := sync.look(version.key)):
        return None
    if there.is_stateful:
        if context.mode.writes:
            context.create_version()
            download.adopt_facts(there, version)
        return PLAN_AGAIN

    def should_download(plan: Plan) -> bool:
        is_of_use = not len(plan.missing) or context.step.options.reuse_previous
        return wanted is not None or {"always": True, "if complete": is_of_use, "never": False}[context.mode.downloads]

    facts = version.refreshing_since(), version.row_check()
    fetched = _fetch(context, version, list, wanted, should_download)
    plan, offer = fetched.plan, fetched.left_there
    theirs = {chunk.stem for chunk in offer.outlines} if offer else fetched.arrived
    rows = plan.rows_from([chunk for chunk in plan.chunks if chunk.stem in theirs]) if plan else 0
    if rows and wanted is None:
        context.note(f"{plural(rows, 'row')} {'would come' if offer else 'came'} from the remote {there.remote}.")
    if sync.lost and (plan is None or len(plan.missing)):
        context.note(
            f"{plural(len(sync.lost), 'chunk')} in the remote could not be used: damaged, or removed just now."
        )
    has_news = offer or fetched.arrived or facts != (version.refreshing_since(), version.row_check())
    return Extra(offer) if has_news else None


def chunks_to_borrow(context: Context, key: str, adapt: Adapt = list) -> list[Chunk]:
    """The chunks of another version, after those that this step can use have been downloaded, if the mode may write."""
    version = context.version.cache.version(key)
    offer = _fetch(context, version, adapt, None, lambda _: context.mode.writes).left_there
    return adapt(context.chunks_of(version, offer))


def chunks_to_count(context: Context, key: str, adapt: Adapt = list) -> list[Chunk]:
    """The chunks of another version, or their outlines if only the remote has it. Nothing is downloaded."""
    version, offer = context.version.cache.version(key), None
    if not version.exists() and (there := context.sync.look(key)) and not there.is_stateful:
        with context.sync.reading():
            offer = offer_of(context, there, version)
    return adapt(context.chunks_of(version, offer))


def _fetch(
    context: Context, version: Version, adapt: Adapt, wanted: Spans | None, should_download: Callable[[Plan], bool]
) -> _Fetched:
    """Plan with the outlines of a version's chunks, and download those that the plan uses."""
    sync, fetched = context.sync, _Fetched()
    with sync.reading():
        for attempt in range(ROUNDS):
            lost_before = len(sync.lost)
            if not (there := sync.look(version.key, again=attempt > 0)) or there.is_stateful:
                break
            offer, used = offer_of(context, there, version), set[str]()
            if offer.outlines or fetched.arrived:
                fetched.plan = plan = match(context.step, adapt(context.chunks_of(version, offer)), wanted)
                used = {chunk.stem for chunk in plan.used_chunks()}
                if not should_download(plan):
                    fetched.left_there = offer
            if fetched.left_there or not context.mode.writes:
                break
            download_chunks(context, there, version, offer, used, fetched.arrived)
            if len(sync.lost) == lost_before:
                break
    return fetched


def offer_of(context: Context, there: RemoteVersion, version: Version) -> Offer:
    """The outlines of the chunks that the remote has of a version, and that this machine lacks."""
    if version.exists():
        context.lease(version)
    stored, sync = chunks.load_chunks(version)[0], context.sync
    outlines, lost = outline.fetch_others(there, stored, but=sync.lost, discard=context.mode.writes)
    sync.lost |= lost
    order = max(there.order, refreshes.order_of(version))
    outlines = outlines if context.mode.replaces else order.safe_to_download(outlines, there.runs)
    return Offer(outlines, order, outline.outline_of(there.remote, there.key).row_check())


def download_chunks(
    context: Context, there: RemoteVersion, version: Version, offer: Offer, used: set[str], arrived: set[str]
) -> None:
    """Download the `used` chunks. Each is added to `arrived` at once, since it counts even if the remote then fails."""
    progress, chosen = context.progress, [chunk for chunk in offer.outlines if chunk.stem in used]
    stored = chunks.load_chunks(version)[0] if offer.outlines else []
    wanted = offer.order.with_replacements(chosen, offer.outlines, stored)
    total, done = sum(chunk.size for chunk in wanted), 0

    def show(chunk: Chunk | None = None) -> None:
        nonlocal done
        if chunk:
            arrived.add(chunk.stem)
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
        context.sync.lost.update(download.download(there, version, wanted, show))
    finally:
        progress.reused = 0

"""Takes the rows of an equivalent version: one that differs from today's only in ways that cannot matter.

That needs no token and no call. Two versions are equivalent if they have the same canonical digest, which leaves out
names that no code sees and parts of values that no code reads. After a name is added to `ignore=`, it is enough that
they have the same one with that name counted.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache, partial

from dscache import keys
from dscache.display.report import plural
from dscache.errors import UnhashableError
from dscache.fs.files import is_writable
from dscache.keys.implicit.clock import date_of
from dscache.plan import Plan
from dscache.run.borrow.donor import Donor
from dscache.run.context import Context
from dscache.run.download import chunks_to_borrow
from dscache.run.naming import recipe_of
from dscache.store import marks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import load_likeness

MOST_VERSIONS = 5  # Of the step's history. Each costs reading its recipe, perhaps from the remote.
_ONLY_IGNORE = "Only what is ignored changed"


def donors(context: Context) -> Iterator[Donor]:
    for version, reason in versions(context):
        chunks = chunks_to_borrow(context, version.key)
        yield Donor(chunks, partial(_note, reason), partial(_take_over, context, version), calls=False)


def _note(reason: str, rows: int) -> str:
    return f"{reason}, so {plural(rows, 'row')} came from the earlier version."


def _take_over(context: Context, version: Version, _: Plan, found: Plan, __: Version) -> list[Chunk]:
    """The chunks of `found`. What the check of `per_row` found out about the earlier version holds for today's too."""
    if (check := version.row_check()) and not context.version.row_check():
        context.version.mark_rows_checked(check)
    return found.chunks


def versions(context: Context) -> Iterator[tuple[Version, str]]:
    """Yield the equivalent versions, latest first, each with how it differs. Rows from before a refresh stay away."""
    today, digest = context.version, context.canonical[0]
    if context.mode.replaces or refreshes.order_of(today).last_refresh:
        return
    marked = marks.keys_with(today.cache, digest)
    is_new = not today.exists()
    variant = cache(partial(_variant, context))
    for key in dict.fromkeys([*context.history.other_keys[:MOST_VERSIONS], *marked]):
        known = context.sync.known(key)
        if key == today.key or not can_lend(context, known) or not (stored := known.recipe()):
            continue
        canonical, ignored = load_likeness(stored)
        if not set(ignored or ()) <= set(context.capture.ignore):  # Its calls have not recorded those reads.
            continue
        has_safe_state = not known.state() or len(marks.of(known)) > len(canonical)
        if key in marked or digest in canonical:
            yield today.cache.version(key), _reason(context, known)
        elif is_new and has_safe_state and not {key, *canonical}.isdisjoint(variant(ignored)):
            yield today.cache.version(key), _ONLY_IGNORE
    if is_new and context.capture.has_limiters:
        with suppress(UnhashableError):
            key = context.capture.variant(counts_limiters=True).recipe.key
            if (known := context.sync.known(key)).recipe() and not known.state():
                yield today.cache.version(key), "A rate limiter no longer counts"


def can_lend(context: Context, version: Version) -> bool:
    """Whether a version's calls stand on their own for today's step: it has no state, or none that is not ignored."""
    names = version.state()
    return not names or (context.capture.ignores(names) and context.step.options.row_index is None)


def _variant(context: Context, ignored: Sequence[str] | None) -> tuple[str, ...]:
    """The key and canonical digest that today's step has with only some of its `ignore=` names, if those are fewer."""
    capture = context.capture
    fewer = capture.ignore[len(context.step.options.ignore) :] if ignored is None else ignored
    if set(fewer) < set(capture.ignore):
        with suppress(UnhashableError):
            other = capture.variant(ignore=fewer)
            return other.recipe.key, other.canonical_digests()[0]
    return ()


def _reason(context: Context, version: Version) -> str:
    """Say how an equivalent version differs from today's."""
    before, today = recipe_of(version), context.capture.recipe
    if before is None or version.state() or date_of(before) != date_of(today):
        return _ONLY_IGNORE
    edited = [it for it in keys.compare(before, today) if it.kind != "function" and it.verb == "changed"]
    if not (names := ", ".join(dict.fromkeys(it.name for it in edited[:3]))):
        return "Only names changed"
    return f"Only names changed, or parts of {names} that the step does not read"


def mark_if_unmarked(context: Context) -> None:
    """After a hit, mark a version that came from a remote or from an older dscache, so that a rename finds it."""
    if not marks.of(context.version) and is_writable(context.version.folder):
        marks.add(context.version, context.capture.canonical_digests())


@contextmanager
def keeping_rows_for_ignore(context: Context) -> Iterator[None]:
    """If the block finds state that is safe to ignore, mark the version for the step that follows that advice."""
    try:
        yield
    finally:
        if context.version.state() and context.progress.done:
            with suppress(Exception):  # A mark only saves work, and must not hide the step's own error.
                _mark_for_ignore(context)


def _mark_for_ignore(context: Context) -> None:
    capture, version = context.capture, context.version
    names = capture.changed(context.attribution.shared())  # Checks ended with the first state that was found.
    version.mark_stateful(list(dict.fromkeys([*version.state(), *names])))
    # A memo may have served a file to a row that never opened it.
    safe = {"counter"} if context.attribution.has_named else {"counter", "memo"}
    if names and capture.kinds_of_state(names) <= safe:
        marks.add(version, capture.variant(ignore=[*capture.ignore, *names]).canonical_digests())

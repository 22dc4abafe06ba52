"""Makes a pass's missing calls, a window at a time, and decides whether they may be stored.

The function is watched only inside a window, so the consumer's own code runs in an untouched process.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial

from dscache import scope
from dscache.errors import CacheMiss, DryRunStop, DscacheError
from dscache.execute.call import rare_collections
from dscache.execute.chunker import CHUNK_BYTES
from dscache.execute.interrupts import Interrupts, Terminated, unwinding_on_signals
from dscache.muting import unobserved
from dscache.observe.hooks import watching
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.run import verdicts
from dscache.run.context import Context
from dscache.run.modes import Mode
from dscache.run.verdicts import Why
from dscache.store.format import DRAWS
from dscache.stream import batches, locking, randomness, values, verdict
from dscache.stream.calls import Call, Caller
from dscache.stream.guard import Guard
from dscache.stream.recording import Recording
from dscache.stream.row_caller import RowCaller
from dscache.stream.step import StreamStep
from dscache.stream.stored import StoredCalls

DRAWS_NOTE = (
    "The function draws random numbers, so it is not cached, and each pass draws anew. "
    'To keep the first draws: --ignore random (ignore=["random"]).'
)
DOUBT_NOTE = (
    "Random numbers were drawn while the function ran, by it or by another thread, so those calls are not cached. "
    'To keep them all the same: --ignore random (ignore=["random"]).'
)
MOST_SHARED = 1 << 16  # Under `distinct`, a pass remembers this many of its own calls.


class Queue(deque[Call]):
    """The calls that a reader has read ahead."""

    is_cached = True  # Its calls may have stored records, or results that were made under the key.


class Windows:
    """Gives calls their results, from the cache or from the function. Without a `context`, nothing is cached."""

    guard: Guard

    def __init__(
        self, step: StreamStep, mode: Mode, context: Context | None, caller: Caller, shown: Progress, stack: ExitStack
    ) -> None:
        self._step, self._mode, self._caller, self._progress = step, mode, caller, shown
        self._uploads = stack.enter_context(ExitStack())
        self.context, self.is_caching = context, context is not None
        self.why: Why | None = None  # Set before the first call.
        self.seconds = self.seconds_saved = self._window_seconds = 0.0
        self.most_calls, self.stored_calls = 1 << 30, 0  # To look up at once, and in all.
        self.recording: Recording | None = None
        self._stored: StoredCalls | None = None
        self._recent: dict[bytes | None, bytes | None] = {}
        self._recent_bytes = 0
        self._in_flight = 0  # The windows in which the function is running. What they hold open would look like state.
        self._may_have_state = False  # Calls have been made since the last check.
        self._is_outdated = False  # Something that the function depends on was changed from outside.
        if context:
            self.guard, self.recording = Guard(context), Recording(context)
            context.sync.look(context.version.key)
            if names := context.state():
                self.stop_caching(self._state_note(names))
            else:
                self._stored = StoredCalls(context, step)
                self.most_calls, self._by_row = self._stored.most_calls, RowCaller(context, caller)
                self.stored_calls = sum(chunk.rows for chunk in self._stored.chunks)

    def stop_caching(self, note: str) -> None:
        """Run the rest of the pass as `datasets` would."""
        self.is_caching = False
        self._progress.note(note)
        if self.recording:
            self.recording.drop_unchecked()

    def _forget(self, waiting: Queue) -> None:
        """Once caching has stopped, take the stored records from waiting calls, and results made with old values."""
        if waiting.is_cached and not self.is_caching:
            waiting.is_cached = False
            for call in waiting:
                if call.parts and all(part.result for part in call.parts):
                    self._join(call)
                call.record, call.parts = None, ()
                if self._is_outdated:
                    call.result = call.error = None

    def _state_note(self, names: list[str]) -> str:
        assert self.context
        return (
            f"The function changes {', '.join(names)}, so its calls depend on each other, and it is not cached. "
            f"{self.context.capture.advice(names)}"
        )

    # Reusing.

    def look_up(self, calls: Sequence[Call]) -> None:
        """Digest the inputs of some calls, and give those that are stored their records."""
        if self._step.per_row and self.is_caching:
            for call in calls:
                call.parts = batches.rows_of(call)
            calls = [part for call in calls for part in call.parts]
        self._caller.digest_all(calls)
        if self.is_caching and self.context and self._stored and self._stored.chunks:
            self.context.capture.activate()
            with self._own_work():
                self._stored.look_up(calls)
        self._progress.advance()

    def _count_reused(self, call: Call) -> None:
        self._progress.reused += call.rows
        self.seconds_saved += self._stored.seconds_each  # type: ignore[union-attr]

    def _check_between_rows(self, row: int) -> None:
        """Stop caching if something other than the function has changed what it depends on."""
        if not self._in_flight and (changed := self._find_change(row)):
            self._is_outdated = not self._may_have_state  # Calls that changed state must not be made twice.
            self.stop_caching(f"{changed} changed during the pass, so its other rows were not cached.")

    def _find_change(self, row: int) -> str:
        assert self.recording and self._stored
        with self._own_work():
            if not (changed := self.guard.find_change(row, self._stored.in_use)):
                self._may_have_state = False
                self.recording.pass_check(self.guard.shared)
        return changed

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        assert self.context
        with unwinding_on_signals(), unobserved(), self.context.version.cache.keeping_digests():
            yield

    # Computing.

    def before_calls(self, row: int) -> None:
        """Raise if the mode allows no call. Otherwise, before the first one, work out why it is needed."""
        if self.why is not None:
            return
        context = self.context
        if not self._mode.calls:
            report = verdict.forecast(context, self._stored, row) if context else None
            if self._step.options.mode != DRY_RUN:
                raise CacheMiss(
                    f"Row {row} of the stream is not in the cache.\n{report or self._progress.notes[-1]}\n"
                    'Run it without --cached-only (mode="cached-only") to compute it.'
                )
            self._progress.finish(Run(report) if report else None, keep=False)
            raise DryRunStop
        self.why = Why()
        if context:
            with self._own_work():
                self.why = verdict.explain(context, self._stored, row)
                try:
                    context.create_version()
                    verdicts.record(context, verdicts.stopped_report(self._progress, self.why))  # For after a kill.
                except OSError as error:
                    self.stop_caching(f"The function is not cached. {error}")
                self._uploads.enter_context(context.sync.uploading(context.history.name))
                context.capture.clear_caches()
            self._progress.why = "; ".join(
                filter(None, [*(it.headline for it in self.why.changes[:1]), self.why.reason])
            )

    def complete(self, waiting: Queue, row: int) -> None:
        """Give the first of the waiting calls a result or an error, and make the next ones while a window lasts."""
        __tracebackhide__ = True
        if self.is_caching and (row >= self.guard.next_row or time.perf_counter() > self.guard.next_time):
            self._check_between_rows(row)
        first = waiting[0]
        while True:
            if not self.is_caching:
                self._forget(waiting)
            if first.result is not None or first.error is not None:
                return None
            if first.record is not None:
                return self._count_reused(first)
            if first.parts and all(part.record or part.result for part in first.parts):
                return self._join(first)
            with locking.undisturbed() as interrupts:
                try:
                    self._window(waiting, row, partial(self._make, interrupts))
                except Terminated:  # The process ends with this block.
                    if self.recording:
                        self.recording.commit()
                    raise

    def _window(self, waiting: Queue, row: int, make: Callable[..., None]) -> None:
        __tracebackhide__ = True
        self.before_calls(row)
        if is_checked := self.is_caching and self.guard.is_cheap:
            self._check_between_rows(row)
        self._forget(waiting)
        missing = [call for call in waiting if call.result is None and call.record is None and call.error is None]
        if self.is_caching:
            self._watched_window(missing, row, is_checked, partial(make, is_watched=True))
        else:
            with scope.in_step():
                make(missing, is_watched=False)
            self._progress.advance(sum(call.rows for call in missing if call.result))
        for note in self._caller.pause.news():
            self._progress.note(note, urgent=True)

    def _make(self, interrupts: Interrupts, calls: list[Call], *, is_watched: bool) -> None:
        """Make calls for as long as a window lasts, and cut the list to those. Other readers may work meanwhile."""
        __tracebackhide__ = True
        started = time.perf_counter()
        self.seconds -= 0 if self._in_flight else started
        self._in_flight, self._may_have_state = self._in_flight + 1, True
        try:
            locking.lock.release()
            with interrupts.allowed():
                del calls[self._caller.make(calls, is_watched=is_watched) :]
        finally:
            locking.lock.acquire()
            self._in_flight, self._window_seconds = self._in_flight - 1, time.perf_counter() - started
            self.seconds += 0 if self._in_flight else time.perf_counter()
            locking.window_ended.notify_all()

    def _watched_window(self, missing: list[Call], row: int, is_checked: bool, make: Callable[..., None]) -> None:
        __tracebackhide__ = True
        context, step = self.context, self._step
        assert context and self.recording
        context.capture.activate()
        before, made = randomness.generator_states(), list[Call]()
        try:  # Putting the wrappers in place makes enough objects to set off a collection.
            with (
                rare_collections() if len(missing) > 16 else nullcontext(),
                scope.in_step(),
                context.version.cache.keeping_digests(),
                watching(step.function, step.keywords),
            ):
                randomness.note_unseeded()
                if step.per_row:
                    self._by_row.make(missing, made, make)
                    self.recording.facts.update(self._by_row.facts)
                else:
                    made += self._distinct(missing) if step.options.distinct else missing
                    make(made)
        finally:  # After an interrupt too, since the calls before it have been paid for.
            has_drawn = bool(randomness.drawn_from(before, randomness.generator_states()))
            self._keep([call for call in made if call.result or call.error], has_drawn)
            self._check_for_state(row, is_checked)

    def _distinct(self, missing: list[Call]) -> list[Call]:
        """The calls that equal no earlier one. Those that equal a call which this pass has made get its record."""
        firsts: dict[object, Call] = {}
        for call in missing:
            call.record = self._recent.get(call.digest)
            if call.record is None:
                firsts.setdefault(call.digest or id(call), call)
        return list(firsts.values())

    def _keep(self, made: list[Call], has_drawn: bool) -> None:
        """Count a window's calls, and hand those that may be stored to the recording."""
        assert self.context and self.recording and self._stored
        with self._own_work():
            self.recording.attribute_reads(made, self._caller)
        done = [part for call in made if call.result for part in call.parts or [call] if part.result]
        self._progress.advance(sum([call.rows for call in done]))
        if has_drawn and self._step.keeps_draws:
            self.recording.facts[DRAWS] = True
        elif has_drawn and threading.current_thread() is threading.main_thread():
            self.stop_caching(DRAWS_NOTE)
        elif has_drawn:  # The consumer goes on while `datasets` fetches a row on a thread.
            self._progress.note(DOUBT_NOTE)
            return
        if not self.is_caching:
            return
        for call in [call for call in done if call.expected]:
            self._compare(call)
            self._stored.note_checked(self.context.attribution.shared())
        new = [call for call in done if call.record and not call.expected]
        with self._own_work():
            self.recording.add(new, self._window_seconds)
        if self._step.options.distinct:
            self._recent_bytes += sum(len(call.record or b"") for call in new)
            if len(self._recent) > MOST_SHARED or self._recent_bytes > CHUNK_BYTES:
                self._recent, self._recent_bytes = {}, 0
            self._recent.update((call.digest, call.record) for call in new)

    def _compare(self, call: Call) -> None:
        """Raise if a call that was made again did not give its stored result."""
        stored = Call(call.given, call.indices, call.rows)
        stored.record = call.expected
        if call.record != call.expected and not values.are_close(stored.outcome().output, call.outcome().output):
            row = call.indices[0] if type(call.indices) is list else call.indices
            finding = (
                f"the function now gives another result{'' if row is None else f' for row {row}'} than the stored one"
            )
            if self._mode.verifies:
                raise DscacheError(f'--verify failed: {finding}. Use --refresh (mode="refresh") to replace it.')
            raise DscacheError(f"--accept is refused, since {finding}. Leave the flag out to compute the rows anew.")

    def _check_for_state(self, row: int, was_checked: bool) -> None:
        """Check after a window. A change is the function's own only if there was none just before the window."""
        assert self.context and self.recording
        is_due = time.perf_counter() > self.guard.next_time or self.recording.unchecked_bytes > CHUNK_BYTES
        if not (was_checked or is_due or not row):
            return
        locking.window_ended.wait_for(lambda: not (self._in_flight and self.is_caching))
        if self.is_caching and (changed := self._find_change(row)):
            if self.guard.state and (was_checked or not row):
                if threading.current_thread() is threading.main_thread():  # Otherwise it may be the consumer's doing.
                    with suppress(OSError):
                        self.context.version.mark_stateful(self.guard.state)
                self.stop_caching(self._state_note(self.guard.state))
            else:
                self.stop_caching(f"{changed} changed during the pass, so its other rows were not cached.")

    def _join(self, batch: Call) -> None:
        for part in batch.parts:
            if part.result is None:
                self._count_reused(part)
        batch.result = batches.join(batch.parts, self._step.options.row_index, is_filter=self._step.is_filter)

    def finish(self, row: int) -> None:
        """Commit the calls that pass a last check, and upload them."""
        if not (self.context and self.recording):
            return
        if self.is_caching and self.recording.unchecked_bytes and not self._in_flight:
            self._find_change(row)
        self.recording.finish()
        self._uploads.close()
        if self.context.version.exists():
            self.context.sync.catch_up(self.context.history.name)

"""Makes a pass's missing calls, a window at a time, and decides whether they may be stored.

The function is watched only inside a window, so the consumer's own code runs in an untouched process.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from dscache import scope
from dscache.errors import CacheMiss, DryRunStop, DscacheError
from dscache.execute.chunker import CHUNK_BYTES
from dscache.muting import unobserved
from dscache.observe.hooks import watching
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.run import verdicts
from dscache.run.checks.per_row import false_statement
from dscache.run.context import Context
from dscache.run.modes import Mode
from dscache.run.verdicts import Why
from dscache.store.format import ALONE, DRAWS, RowCheck
from dscache.stream import batches, randomness, values, verdict
from dscache.stream.calls import Call, Caller, Result
from dscache.stream.guard import Guard
from dscache.stream.recording import Recording
from dscache.stream.step import StreamStep
from dscache.stream.stored import StoredCalls

DRAWS_NOTE = (
    "The function draws random numbers, so it is not cached, and each pass draws anew. "
    'To keep the first draws: --ignore random (ignore=["random"]).'
)
MOST_SHARED = 1 << 16  # Under `distinct`, a pass remembers this many of its own calls.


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
        self.seconds = self.seconds_saved = 0.0
        self.most_calls = 1 << 30
        self.recording: Recording | None = None
        self._stored: StoredCalls | None = None
        self._row_check: RowCheck | None = None
        self._recent: dict[bytes | None, bytes | None] = {}
        self._recent_bytes = 0
        if context:
            self.guard, self.recording = Guard(context), Recording(context)
            context.sync.look(context.version.key)
            if names := context.state():
                self.stop_caching(self._state_note(names))
            else:
                self._stored = StoredCalls(context, step)
                self.most_calls, self._row_check = self._stored.most_calls, context.version.row_check()

    def stop_caching(self, note: str, waiting: Iterable[Call] = ()) -> None:
        """Run the rest of the pass as `datasets` would. The `waiting` calls lose their stored records."""
        self.is_caching = False
        self._progress.note(note, urgent=self._mode.calls)
        if self.recording:
            self.recording.drop_unchecked()
        for call in waiting:
            call.record, call.parts = None, ()

    def _state_note(self, names: list[str]) -> str:
        assert self.context
        return (
            f"The function changes {', '.join(names)}, so its calls depend on each other, and it is not cached. "
            f"{self.context.capture.advice(names)}"
        )

    # Reusing.

    def look_up(self, calls: Sequence[Call]) -> None:
        """Digest the inputs of some calls, and give those that are stored their records."""
        digest = self._caller.digest
        if self._step.per_row and self.is_caching:
            for call in calls:
                call.parts = batches.rows_of(call)
            calls = [part for call in calls for part in call.parts]
        for call in calls:
            call.digest = digest(call)
        if self.is_caching and self.context and self._stored and self._stored.chunks:
            self.context.capture.activate()
            with self._own_work():
                self._stored.look_up(calls)
        self._progress.advance()

    def count_reused(self, call: Call) -> None:
        self._progress.reused += call.rows
        self.seconds_saved += self._stored.seconds_each  # type: ignore[union-attr]

    def check_between_rows(self, waiting: Iterable[Call], row: int) -> None:
        """Stop caching if something other than the function has changed what it depends on."""
        if changed := self._find_change(row):
            self.stop_caching(f"{changed} changed during the pass, so its other rows were not cached.", waiting)
            for call in waiting:  # They were made ahead, with the old values.
                call.result = call.error = None

    def _find_change(self, row: int) -> str:
        assert self.recording and self._stored
        with self._own_work():
            if not (changed := self.guard.find_change(row, self._stored.in_use)):
                self.recording.pass_check(self.guard.shared)
        return changed

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        assert self.context
        with unobserved(), self.context.version.cache.keeping_digests():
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
            self._progress.finish(report and Run(report), keep=False)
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

    def complete(self, waiting: deque[Call], row: int) -> None:
        """Give the first of the waiting calls a result or an error, and make the next ones while a window lasts."""
        __tracebackhide__ = True
        first = waiting[0]
        while first.result is None and first.error is None:
            if first.record is not None:
                return self.count_reused(first)
            if first.parts and all(part.record or part.result for part in first.parts):
                return self._join(first)
            self._window(waiting, row)
        return None

    def _window(self, waiting: deque[Call], row: int) -> None:
        __tracebackhide__ = True
        self.before_calls(row)
        if is_checked := self.is_caching and self.guard.is_cheap:
            self.check_between_rows(waiting, row)
        started = time.perf_counter()
        try:
            if self.is_caching:
                self._watched_window(waiting, row, is_checked)
            else:
                missing = [call for call in waiting if call.result is None and call.error is None]
                with scope.in_step():
                    made = missing[: self._caller.make(missing, is_watched=False)]
                self._progress.advance(sum(call.rows for call in made if call.result))
        finally:
            self.seconds += time.perf_counter() - started
        for note in self._caller.pause.news():
            self._progress.note(note, urgent=True)

    def _watched_window(self, waiting: deque[Call], row: int, is_checked: bool) -> None:
        __tracebackhide__ = True
        context, step, recording = self.context, self._step, self.recording
        assert context and recording
        missing = [call for call in waiting if call.record is None and call.result is None and call.error is None]
        context.capture.activate()
        before, started, made = randomness.generator_states(), time.perf_counter(), list[Call]()
        try:
            with (
                scope.in_step(),
                context.version.cache.keeping_digests(),
                watching(step.function, step.keywords),
            ):
                randomness.note_unseeded()
                if step.per_row:
                    self._make_rows(missing, made)
                else:
                    made += self._distinct(missing) if step.options.distinct else missing
                    del made[self._caller.make(made, is_watched=True) :]
        finally:  # After an interrupt too, since the calls before it have been paid for.
            made = [call for call in made if call.result or call.error]
            with self._own_work():
                recording.attribute_reads(made, self._caller)
            done = [part for call in made if call.result for part in call.parts or [call] if part.result]
            self._progress.advance(sum([call.rows for call in done]))
            if randomness.has_drawn(before, randomness.generator_states()):
                recording.facts[DRAWS] = True
                if not step.keeps_draws:
                    self.stop_caching(DRAWS_NOTE, waiting)
            if self.is_caching:
                self._keep(done, time.perf_counter() - started)
                self._check_for_state(waiting, row, is_checked)

    def _distinct(self, missing: list[Call]) -> list[Call]:
        """The calls that equal no earlier one. Those that equal a call which this pass has made get its record."""
        firsts: dict[object, Call] = {}
        for call in missing:
            call.record = self._recent.get(call.digest)
            if call.record is None:
                firsts.setdefault(call.digest or id(call), call)
        return list(firsts.values())

    def _keep(self, done: list[Call], seconds: float) -> None:
        assert self.context and self.recording and self._stored
        for call in [call for call in done if call.expected]:
            self._compare(call)
            self._stored.note_checked(self.context.credit.shared())
        new = [call for call in done if call.record and not call.expected]
        with self._own_work():
            self.recording.add(new, seconds)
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

    def _check_for_state(self, waiting: deque[Call], row: int, was_checked: bool) -> None:
        """Check after a window. A change is the function's own only if there was none just before the window."""
        assert self.context and self.recording
        is_due = time.perf_counter() > self.guard.next_time or self.recording.unchecked_bytes > CHUNK_BYTES
        if (was_checked or is_due or not row) and (changed := self._find_change(row)):
            if self.guard.state and (was_checked or not row):
                with suppress(OSError):
                    self.context.version.mark_stateful(self.guard.state)
                self.stop_caching(self._state_note(self.guard.state), waiting)
            else:
                self.stop_caching(f"{changed} changed during the pass, so its other rows were not cached.", waiting)

    # `per_row`.

    def _make_rows(self, missing: list[Call], made: list[Call]) -> None:
        """Call the function on the missing rows of some batches, and split its results by row."""
        batches_lacking = [call for call in missing if not all(part.record or part.result for part in call.parts)]
        owners: list[Call] = []
        for batch in batches_lacking:
            places = [place for place, part in enumerate(batch.parts) if not (part.record or part.result)]
            is_alone = bool(self._row_check and self._row_check.alone)
            for group in [[place] for place in places] if is_alone else [places]:
                made.append(call := batches.select(batch, group))
                call.digest, call.parts = self._caller.digest(call), [batch.parts[place] for place in group]
                owners.append(batch)
        del made[self._caller.make(made, is_watched=True) :]
        for call, batch in zip(made, owners):
            batch.error = batch.error or call.error
            if call.result:
                self._split(call, call.result)
        for batch in dict.fromkeys(owners[: len(made)]):
            if all(part.record or part.result for part in batch.parts):
                self._join(batch)

    def _split(self, call: Call, result: Result) -> None:
        assert self.context and self.recording
        row_index = self._step.options.row_index
        found = batches.by_row(result, call.rows, row_index)
        if found is None and call.rows == 1:
            raise false_statement("it did not return columns of one length")
        if found is None:
            self._row_check = RowCheck(alone=True)
            self.context.version.mark_rows_checked(self._row_check)
            self._progress.note("Rows give no output or several, so the function gets them one at a time.")
            return
        if self._row_check is None and call.rows > 1:
            self._check_rows(call, found)
        if self._row_check and self._row_check.alone:
            self.recording.facts[ALONE] = True
        for part, own in zip(call.parts, found):
            part.result, part.record = own, self._caller.dump(own) if part.digest else None

    def _check_rows(self, call: Call, together: list[Result]) -> None:
        """Raise if the smallest or the largest row of a batch gives another result alone. A key is checked once."""
        assert self.context
        sizes = [len(repr(self._caller.visible(part))) for part in call.parts]
        samples = False
        for place in {sizes.index(min(sizes)), sizes.index(max(sizes))} if not together[0].edits else ():
            alone = self._alone(call, place)
            if alone is not None and not values.are_close(alone, together[place].output):
                if not (samples := not values.are_close(alone, self._alone(call, place))):
                    raise false_statement(f"row {call.indices[place]} gives another result alone than in its batch")
        self._row_check = RowCheck(samples=samples)
        self.context.version.mark_rows_checked(self._row_check)

    def _alone(self, call: Call, place: int) -> object:
        """The output of one row of a batch when the function gets only that row, or None if that fails."""
        self._caller.make([single := batches.select(call, [place])], is_watched=False)
        found = single.result and batches.by_row(single.result, 1, self._step.options.row_index)
        return found[0].output if found else None

    def _join(self, batch: Call) -> None:
        for part in batch.parts:
            if part.result is None:
                self.count_reused(part)
        batch.result = batches.join(batch.parts, self._step.options.row_index, is_filter=self._step.is_filter)

    def finish(self, row: int) -> None:
        """Commit the calls that pass a last check, and upload them."""
        if not (self.context and self.recording):
            return
        if self.is_caching and self.recording.unchecked_bytes:
            self._find_change(row)
        self.recording.finish()
        self._uploads.close()
        if self.context.version.exists():
            self.context.sync.catch_up(self.context.history.name)

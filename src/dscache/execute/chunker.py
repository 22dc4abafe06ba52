"""Collects finished calls, and commits them as chunks: on bytes, on time, and on the way out."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import pyarrow as pa

from dscache.display.report import Failure
from dscache.execute.interrupts import Interrupts
from dscache.execute.job import Receipt
from dscache.execute.retries import Pause
from dscache.execute.state import SHARE, Watch
from dscache.muting import unobserved
from dscache.observe.attribution import ReadCredit
from dscache.observe.created import CreatedFiles
from dscache.observe.reads import Read
from dscache.store.chunks import Chunk, Content
from dscache.store.format import dump_reads
from dscache.store.writer import Writer

CHUNK_SECONDS = 5.0
CHUNK_BYTES = 32 << 20
PATIENT_BYTES = 4 * CHUNK_BYTES  # While checking for state again would take too large a share of the time.
AHEAD_BYTES = CHUNK_BYTES // 2  # Calls get no further than this ahead of the chunk that is being written.
CHUNK_VARIANTS = 64  # Each is a column, which the other rows of the chunk fill with nulls.
TIMER_SECONDS = 1.0


class Chunker:
    """A chunk is committed only after a check for state, since a later run trusts it without having seen the calls."""

    def __init__(
        self, writer: Writer, credit: ReadCredit, watch: Watch, pause: Pause, receive: Callable[[Receipt], None]
    ) -> None:
        self.credit, self.watch, self.pause, self.interrupts = credit, watch, pause, Interrupts()
        self.created = CreatedFiles()
        self._of_chunk: list[Read] = []
        self._writer, self._receive, self._receipt = writer, receive, Receipt()
        self._contents: list[Content] = []
        self._variants: set[str] = set()
        self._bytes, self._opened = 0, time.perf_counter()
        self._turn = threading.Lock()  # The timer gets it only while the user's function runs.
        self._hand_in: Callable[[], None] = lambda: None
        self._writing: Future[Chunk] | None = None
        self._timer_error: Exception | None = None
        self._wanted: Callable[[], bool] = lambda: True

    @contextmanager
    def collecting(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Once the calls are no longer `wanted`, a stuck one does not hold back the others for long."""
        ended, self._wanted = threading.Event(), wanted
        with self.interrupts.deferred(), self._turn:
            threading.Thread(target=self._keep_time, args=(ended,), name="dscache-timer", daemon=True).start()
            try:
                yield
            finally:
                ended.set()
                try:
                    self.watch.check()
                    self.commit(on_this_thread=self.interrupts.are_deferred)
                finally:
                    self._await_writing()
                    self._report()

    @contextmanager
    def calling(self, hand_in: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Around the user's function. If a call takes long, the timer asks `hand_in` to `add` the ones before it."""
        self._hand_in = hand_in
        self._turn.release()
        try:
            with self.interrupts.allowed():
                yield
        finally:
            self._turn.acquire()
        if self._timer_error:
            raise self._timer_error

    def _keep_time(self, ended: threading.Event) -> None:
        """A call that is stuck must not hold back finished ones, which a kill would then lose."""
        in_doubt = None
        while not ended.wait(TIMER_SECONDS):
            is_time = self._is_old() or not self._wanted()
            if not is_time or self._hand_in is in_doubt or not self._turn.acquire(blocking=False):
                continue
            try:
                with unobserved():
                    self._hand_in()
                    if self._contents and not ended.is_set():
                        if self.watch.sees_nothing_new():
                            self.commit()
                        else:
                            in_doubt = self._hand_in
            except Exception as error:
                self._timer_error = error
            finally:
                self._turn.release()

    def add(self, content: Content, rows: int) -> None:
        self._contents.append(content)
        self._receipt.rows += rows
        self._variants.update(content.legend["variants"])
        self._bytes += content.nbytes

    def depend_on(self, reads: Iterable[Read]) -> None:
        """Have all calls of the open chunk depend on these reads."""
        self._of_chunk += reads

    def fail(self, failure: Failure) -> None:
        self._receipt.failures.append(failure)

    def note(self, text: str) -> None:
        self._receipt.notes.append(text)
        self._report()

    def sleep(self, seconds: float) -> None:
        """Wait inside a call, for a second at most. If the step has stopped meanwhile, the receiver raises."""
        with unobserved():
            self._receive(Receipt())
            time.sleep(min(seconds, TIMER_SECONDS))
            self._receive(Receipt())

    def own_reads(self, reads: Sequence[Sequence[Read]]) -> pa.Array:
        return pa.array([dump_reads(self.credit.confirmed(own)) for own in reads], pa.large_string())

    @property
    def is_due(self) -> bool:
        is_full = self._bytes > (CHUNK_BYTES if self.watch.affordable else PATIENT_BYTES)
        return bool(self._contents) and (is_full or len(self._variants) > CHUNK_VARIANTS or self._is_old())

    def _is_old(self) -> bool:
        return time.perf_counter() - self._opened > max(CHUNK_SECONDS, self.watch.cost / SHARE)

    def between_calls(self) -> None:
        is_due = self.is_due and not self.watch.in_flight
        if is_due or not self.watch.cost:  # The very first call shows most kinds of state.
            self.watch.check()
        if is_due:
            self.commit()
        self._report()

    def commit(self, *, on_this_thread: bool = False) -> None:
        """Writing and syncing leave Python free, so they go on beside the next calls. One chunk at a time.

        The last one needs a thread only to be safe from an interrupt.
        """
        contents, self._contents, self._bytes, self._variants = self._contents, [], 0, set()
        self._await_writing()
        if contents:
            self._writing = Future()
            arguments = (self._writing, contents, self.credit.confirmed([*self.credit.shared(), *self._of_chunk]))
            self._of_chunk = []
            if on_this_thread:
                self._write(*arguments)
            else:
                threading.Thread(target=self._write, args=arguments, name="dscache-writer").start()
        self._opened = time.perf_counter()

    def _write(self, written: Future[Chunk], contents: list[Content], reads: list[Read]) -> None:
        try:
            with unobserved():
                written.set_result(self._writer.commit(contents, reads))
        except BaseException as error:
            written.set_exception(error)

    def _await_writing(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            self._receipt.chunks.append(writing.result())

    def _report(self) -> None:
        if self._writing and (self._writing.done() or self._bytes > AHEAD_BYTES):
            self._await_writing()
        receipt, self._receipt = self._receipt, Receipt()
        self._receive(receipt)

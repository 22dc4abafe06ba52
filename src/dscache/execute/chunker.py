"""Collects finished calls, and commits them as a chunk when they are large or old enough, and when the step ends."""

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
from dscache.execute.state_check import TIME_SHARE, StateCheck
from dscache.muting import unobserved
from dscache.observe.attribution import ReadAttribution
from dscache.observe.created import CreatedFiles
from dscache.observe.reads import Read
from dscache.store.chunks import Chunk, Content
from dscache.store.format import dump_reads
from dscache.store.writer import Writer

CHUNK_SECONDS = 5.0
CHUNK_BYTES = 32 << 20
MOST_CHUNK_BYTES = 4 * CHUNK_BYTES  # The size that a chunk may reach while checks for state are too slow.
AHEAD_BYTES = CHUNK_BYTES // 2  # Calls get no further than this ahead of the chunk that is being written.
CHUNK_VARIANTS = 64  # The most in one chunk. Each is a column, which the chunk's other rows fill with nulls.
TIMER_SECONDS = 1.0


class Chunker:
    """Holds finished calls until they are committed as a chunk.

    A chunk is committed only after a check for state, since a later run trusts it without having seen the calls.
    """

    def __init__(
        self,
        writer: Writer,
        attribution: ReadAttribution,
        state_check: StateCheck,
        pause: Pause,
        receive: Callable[[Receipt], None],
    ) -> None:
        self.attribution, self.state_check, self.pause, self.interrupts = attribution, state_check, pause, Interrupts()
        self.run, self.created = writer.run, CreatedFiles()
        self._of_chunk: list[Read] = []
        self._writer, self._receive, self._receipt = writer, receive, Receipt()
        self._contents: list[Content] = []
        self._variants: set[str] = set()
        self._bytes, self._opened = 0, time.perf_counter()
        self._lock = threading.Lock()  # The timer gets it only while the user's function runs.
        self._flush: Callable[[], None] = lambda: None
        self._writing: Future[Chunk] | None = None
        self._timer_error: Exception | None = None
        self._wanted: Callable[[], bool] = lambda: True

    @contextmanager
    def collecting(self, wanted: Callable[[], bool]) -> Iterator[None]:
        """Collect calls inside the block, and commit the rest when it ends.

        Once `wanted` returns False, finished calls are committed within a second, even while another call is stuck.
        """
        ended, self._wanted = threading.Event(), wanted
        with self.interrupts.deferred(), self._lock:
            threading.Thread(target=self._keep_time, args=(ended,), name="dscache-timer", daemon=True).start()
            try:
                yield
            finally:
                ended.set()
                try:
                    self.state_check.check()
                    self.commit(on_this_thread=self.interrupts.are_deferred)
                finally:
                    self._await_writing()
                    self._report()

    @contextmanager
    def calling(self, flush: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Mark the time in which the user's function runs, when the timer thread may `flush` earlier outputs."""
        self._flush = flush
        self._lock.release()
        try:
            with self.interrupts.allowed():
                yield
        finally:
            self._lock.acquire()
        if self._timer_error:
            raise self._timer_error

    def _keep_time(self, ended: threading.Event) -> None:
        """Commit finished calls from the timer thread while a later call is stuck, so that a kill loses none."""
        in_doubt = None
        while not ended.wait(TIMER_SECONDS):
            is_time = self._is_old() or not self._wanted()
            if not is_time or self._flush is in_doubt or not self._lock.acquire(blocking=False):
                continue
            try:
                with unobserved():
                    self._flush()
                    if self._contents and not ended.is_set():
                        if self.state_check.sees_nothing_new():
                            self.commit()
                        else:
                            in_doubt = self._flush
            except Exception as error:
                self._timer_error = error
            finally:
                self._lock.release()

    def add(self, content: Content, rows: int) -> None:
        self._contents.append(content)
        self._receipt.rows += rows
        self._variants.update(content.legend["variants"])
        self._bytes += content.nbytes

    def depend_on(self, reads: Iterable[Read]) -> None:
        """Make all the calls of the open chunk depend on these reads."""
        self._of_chunk += reads

    def fail(self, failure: Failure) -> None:
        self._receipt.failures.append(failure)

    def note(self, text: str) -> None:
        self._receipt.notes.append(text)
        self._report()

    def sleep(self, seconds: float) -> None:
        """Sleep inside a call, for a second at most. Raises if the step has been stopped meanwhile."""
        with unobserved():
            self._receive(Receipt())
            time.sleep(min(seconds, TIMER_SECONDS))
            self._receive(Receipt())

    def own_reads(self, reads: Sequence[Sequence[Read]]) -> pa.Array:
        return pa.array([dump_reads(self.attribution.confirmed(own)) for own in reads], pa.large_string())

    @property
    def is_due(self) -> bool:
        is_full = self._bytes > (CHUNK_BYTES if self.state_check.affordable else MOST_CHUNK_BYTES)
        return bool(self._contents) and (is_full or len(self._variants) > CHUNK_VARIANTS or self._is_old())

    def _is_old(self) -> bool:
        return time.perf_counter() - self._opened > max(CHUNK_SECONDS, self.state_check.cost / TIME_SHARE)

    def between_calls(self) -> None:
        is_due = self.is_due and not self.state_check.in_flight
        if is_due or not self.state_check.cost:  # The very first call shows most kinds of state.
            self.state_check.check()
        if is_due:
            self.commit()
        self._report()

    def commit(self, *, on_this_thread: bool = False) -> None:
        """Start writing the collected calls as a chunk, once the previous chunk is written.

        Writing goes on in a thread, beside the next calls. The last chunk may be written `on_this_thread` if no
        interrupt can break in.
        """
        contents, self._contents, self._bytes, self._variants = self._contents, [], 0, set()
        self._await_writing()
        if contents:
            self._writing = Future()
            arguments = (
                self._writing,
                contents,
                self.attribution.confirmed([*self.attribution.shared(), *self._of_chunk, *self.created.settle()]),
            )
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

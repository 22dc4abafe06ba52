import signal
import threading
import time
import weakref
from contextlib import contextmanager

import pytest
from support import called, calls, numbers, wait_for

from dscache import cached_map
from dscache.execute.interrupts import signal_main_thread, unwinding_on_signals
from dscache.store.writer import Writer


class Block:
    """It is interrupted as it starts to clean up."""

    def __init__(self, seconds=0):
        self.seconds, self.is_clean = seconds, False

    def __enter__(self):
        pass

    def __exit__(self, *_):
        signal.raise_signal(signal.SIGINT)
        if self.seconds:
            time.sleep(self.seconds)
        self.is_clean = True


@pytest.mark.parametrize("seconds_after", [0, 600])
def test_an_interrupt_waits_for_a_clean_up_and_then_arrives(seconds_after):
    block, before = Block(), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        with unwinding_on_signals():
            with block:
                pass
            time.sleep(seconds_after)
        time.sleep(5)  # The signal may have been sent again just before the end.
    assert (block.is_clean, signal.getsignal(signal.SIGINT)) == (True, before)


def test_a_clean_up_that_is_stuck_can_be_interrupted():
    block = Block(600)
    with pytest.raises(KeyboardInterrupt), unwinding_on_signals(), block:
        pass
    assert not block.is_clean


def test_a_step_inside_the_entering_of_a_block_is_interrupted_at_once():
    reached = []

    @contextmanager
    def prepared():
        with unwinding_on_signals():
            signal.raise_signal(signal.SIGINT)
            reached.append(True)
        yield

    with pytest.raises(KeyboardInterrupt), prepared():
        pass
    assert not reached


def test_an_interrupt_inside_a_finalizer_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt):
        with unwinding_on_signals():
            weakref.finalize(Block(), signal.raise_signal, signal.SIGINT)
        time.sleep(5)


def test_the_last_chunk_outlives_an_interrupt_under_a_handler_of_the_functions_own(monkeypatch):
    def step():
        return cached_map(numbers(5), with_own_handler)

    def interrupted_commit(writer, *arguments):
        signal_main_thread(signal.SIGINT)
        return commit(writer, *arguments)

    before, commit = signal.getsignal(signal.SIGINT), Writer.commit
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Writer, "commit", interrupted_commit)
            step()
    finally:
        signal.signal(signal.SIGINT, before)
    wait_for(lambda: all(thread.name != "dscache-writer" for thread in threading.enumerate()))
    assert calls() == 5
    assert (len(step()), calls()) == (5, 0)


def with_own_handler(row):
    called()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return {"x": row["n"]}

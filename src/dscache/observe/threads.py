"""Decides which call a thread's reads belong to: one that started it, gave it a task, or shares a queue with it."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable, Iterable
from contextvars import ContextVar
from functools import partial
from queue import SimpleQueue
from types import CodeType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from dscache.observe import reach, wrappers
from dscache.observe.callers import RUNNERS, Callers
from dscache.observe.recorder import Recorder
from dscache.observe.wrappers import Function

_CHANNELS = (SimpleQueue, deque)  # Every other queue, condition and event holds a deque.
POOL_METHODS = ("apply_async", "imap", "imap_unordered", "map", "map_async", "starmap", "starmap_async")
_current: ContextVar[Recorder | None] = ContextVar("dscache recorder", default=None)
_active: list[Recorder] = []
_between: list[Recorder] = []  # Takes what threads read ahead while no call runs, for the next call.
_starters: WeakKeyDictionary[threading.Thread, Recorder] = WeakKeyDictionary()
_channels: dict[int, object] = {}  # The queues that the running functions can reach.
_sharing: dict[tuple[int, CodeType], bool] = {}  # Whether a thread's task reaches one of those queues.


def begin(recorder: Recorder) -> None:
    """Make a recorder take this task's reads, with those that threads have made since the last call ended."""
    while _between:
        recorder.reads += _between.pop().reads
    _active.append(recorder)
    _current.set(recorder)


def end(recorder: Recorder, outer: Recorder | None) -> None:
    _current.set(outer)
    if not _between and (_starters or _channels):
        _between.append(recorder.successor())
    if recorder in _active:
        _active.remove(recorder)


def own_recorder() -> Recorder | None:
    """The recorder of the call that this task or thread was started for, or None."""
    recorder = _current.get()
    if recorder is None and _starters:
        return _starters.get(threading.current_thread())
    return recorder


def may_serve() -> bool:
    """Whether a running function reaches a queue, through which any thread might work for it."""
    return bool(_channels)


def listeners(own: Recorder | None, callers: Callers) -> list[Recorder]:
    """The recorders that take this thread's reads. If it is unclear for which call it works, all of them do."""
    if own in _active:
        return [own]
    if own or (not callers.is_under_dscache and _shares_a_channel(callers)):
        return _active.copy() or _between.copy()
    return []


def note_channels(near_function: Iterable[object]) -> None:
    """Remember the queues among the objects near a step's function."""
    _channels.update((id(found), found) for found in near_function if issubclass(type(found), _CHANNELS))
    _sharing.clear()


def _shares_a_channel(callers: Callers) -> bool:
    """Whether the code on a thread's stack reaches a queue that a running function reaches too.

    A pool's own frames are left out, as its queue says nothing about the task.
    """
    frames = [frame for frame in callers.frames if frame.f_globals.get("__name__") not in RUNNERS]
    if not frames:
        return False
    key = threading.get_ident(), frames[-1].f_code
    if key not in _sharing:
        roots = [value for frame in frames for value in reach.named_by(frame.f_code, frame.f_globals)]
        roots += [it for frame in frames if frame.f_locals is not frame.f_globals for it in frame.f_locals.values()]
        _sharing[key] = any(id(found) in _channels for found in reach.near(roots))
    return _sharing[key]


def forget() -> None:
    """Clear what was known during a step.

    A thread that a function started is remembered, as it may serve later steps.
    """
    for collection in (_between, _channels, _sharing):
        collection.clear()
    for thread in list(_starters):
        if getattr(getattr(thread, "_target", None), "__module__", "") in RUNNERS:
            _starters.pop(thread, None)


def _follow_start(start: Function) -> Function:
    def started(thread: threading.Thread) -> None:
        if (recorder := own_recorder()) and isinstance(thread, Hashable):
            _starters[thread] = recorder
        start(thread)

    return started


def _follow_task(submit: Function) -> Function:
    def submitted(pool: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (recorder := own_recorder()) and args:
            args = partial(_run_for, recorder, args[0]), *args[1:]
        elif recorder and "func" in kwargs:
            kwargs["func"] = partial(_run_for, recorder, kwargs["func"])
        return submit(pool, *args, **kwargs)

    return submitted


def _run_for(recorder: Recorder, task: Function, /, *args: Any, **kwargs: Any) -> Any:
    token = _current.set(recorder)
    try:
        return task(*args, **kwargs)
    finally:
        _current.reset(token)


def _wrap_pool(module: ModuleType) -> None:
    for name in POOL_METHODS:
        wrappers.wrap(module, f"ThreadPool.{name}", _follow_task)


WRAPPERS = {
    "threading": lambda module: wrappers.wrap(module, "Thread.start", _follow_start),
    "concurrent.futures.thread": lambda module: wrappers.wrap(module, "ThreadPoolExecutor.submit", _follow_task),
    "multiprocessing.pool": _wrap_pool,
    "multiprocess.pool": _wrap_pool,
}

"""Passes an event from a wrapper or the audit hook to its handler, once for each call that it concerns."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from dscache import muting
from dscache.observe import threads
from dscache.observe.callers import Callers
from dscache.observe.wrappers import Function, Wrap

_BAD_ARGUMENTS = (OSError, ValueError, TypeError, LookupError, AttributeError)  # These are for the real call to raise.
Handler = Callable[..., None]  # Takes a recorder, the callers, and the arguments of the call that was seen.


def report(handler: Handler, /, *args: Any, **kwargs: Any) -> None:
    """Call `handler` with the recorder of each call that this thread works for."""
    if muting.is_muted() or not ((own := threads.own_recorder()) or threads.may_serve()):
        return
    with muting.unobserved():
        callers = Callers.starting_at(sys._getframe(1))
        if not callers.are_importing:  # An import counts as a module, not by what it reads.
            for recorder in threads.listeners(own, callers):
                try:  # noqa: SIM105 (`suppress` is slow for something that runs at each read)
                    handler(recorder, callers, *args, **kwargs)
                except _BAD_ARGUMENTS:
                    pass


def before(handler: Handler) -> Wrap:
    """Make a wrapper that reports a call to `handler`, and then makes the call."""

    def wrap(plain: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            report(handler, *args, **kwargs)
            return plain(*args, **kwargs)

        return wrapper

    return wrap

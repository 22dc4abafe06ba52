"""Runs around every cell, to note which of the user's code is loaded."""

from __future__ import annotations

import logging
from functools import partial
from typing import Any

from dscache import progress
from dscache.code import modules, reloading

in_cell = False


def _around_cell(starting: bool, *_: object) -> None:
    global in_cell
    in_cell = starting
    try:
        modules.refresh()
        if not starting:
            progress.notify()
    except Exception:  # Keys check the running code themselves, so the worst outcome is a needless miss.
        logging.getLogger("dscache").debug("The cell hook failed", exc_info=True)


_CALLBACKS = {"pre_run_cell": partial(_around_cell, True), "post_run_cell": partial(_around_cell, False)}


def install(shell: Any) -> None:
    remove(shell)
    for event, callback in _CALLBACKS.items():
        shell.events.register(event, callback)
    _around_cell(in_cell)


def remove(shell: Any) -> None:
    for event, callback in _CALLBACKS.items():
        if callback in shell.events.callbacks[event]:
            shell.events.unregister(event, callback)


def reload_edited(namespace: dict[str, Any]) -> list[str]:
    """A module may map at its top level. Left to stock `datasets`, that would give rows from before the edit."""
    from dscache.api.reroute import rerouting  # This imports `datasets`, which loading the extension does not.

    with rerouting():
        return reloading.reload_edited(namespace)

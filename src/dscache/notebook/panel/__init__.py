"""The live panel that `dscache.panel()` shows. `live.py` puts it together, and each other file draws one part of it."""

from __future__ import annotations

from typing import Any

from IPython import get_ipython

from dscache.notebook import hook
from dscache.notebook.panel.live import Panel

MOST_LIVE = 4  # Running the cell again leaves the earlier panel behind, with nobody looking.
_shown: list[Panel] = []


def panel() -> Any:
    """Return a widget that draws your steps as they run, what each edit did, your modules, and what the cache holds.

    >>> dscache.panel()
    """
    if shell := get_ipython():
        hook.install(shell)
    hook.start_recording()
    _shown[:] = [shown for shown in _shown if shown.is_live]
    if len(_shown) >= MOST_LIVE:
        _shown.pop(0).close()
    _shown.append(Panel())
    return _shown[-1].widget

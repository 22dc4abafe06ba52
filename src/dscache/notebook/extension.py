"""`%load_ext dscache`, and its undoing."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from dscache import progress, scope
from dscache.notebook import hook, magics, shell, verdict


def load_ipython_extension(ipython: Any) -> None:
    ipython.register_magics(magics.DscacheMagics)
    shell.set_completer(ipython, "%%cached_map", magics.complete_cell)
    shell.set_completer(ipython, "%dscache", magics.complete_line)
    progress.new_display = verdict.RichDisplay if shell.has_front_end(ipython) else partial(progress.TextDisplay, print)
    hook.install(ipython)


def unload_ipython_extension(ipython: Any) -> None:
    hook.remove(ipython)
    hook.in_cell = False
    progress.new_display, scope.namespace = progress.TextDisplay, None
    for magic in ("%%cached_map", "%dscache"):
        shell.set_completer(ipython, magic, None)
    shell.remove_magics(ipython, magics.DscacheMagics)
    if reroute := sys.modules.get("dscache.api.reroute"):
        reroute.disable()

"""`%load_ext dscache`, and its undoing."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from dscache import progress, scope
from dscache.notebook import edits, hook, magics, shell, verdict


def load_ipython_extension(ipython: Any) -> None:
    _remove_transformer(ipython)
    ipython.register_magics(own := magics.DscacheMagics(ipython))
    ipython.input_transformers_post.append(own.pass_on_await)
    shell.set_completer(ipython, "%%cached_map", magics.complete_cell)
    shell.set_completer(ipython, "%dscache", magics.complete_line)
    progress.new_display = verdict.RichDisplay if shell.has_front_end(ipython) else partial(progress.TextDisplay, print)
    hook.install(ipython)
    edits.start_recording()


def unload_ipython_extension(ipython: Any) -> None:
    hook.remove(ipython)
    edits.stop_recording()
    hook.in_cell = False
    progress.new_display, scope.namespace = progress.TextDisplay, None
    for magic in ("%%cached_map", "%dscache"):
        shell.set_completer(ipython, magic, None)
    _remove_transformer(ipython)
    shell.remove_magics(ipython, magics.DscacheMagics)
    if reroute := sys.modules.get("dscache.api.reroute"):
        reroute.disable()


def _remove_transformer(ipython: Any) -> None:
    for transformer in list(ipython.input_transformers_post):
        if getattr(transformer, "__module__", None) == magics.__name__:
            ipython.input_transformers_post.remove(transformer)

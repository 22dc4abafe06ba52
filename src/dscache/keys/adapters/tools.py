"""Widgets, progress bars, templates and other small libraries."""

from __future__ import annotations

import sys
from typing import Any

from dscache.keys.adapters.registry import adapts, fields, inert, made_of, register, without
from dscache.keys.breakdown import Breakdown

inert(
    """loguru.Logger tqdm.tqdm rich.Console rich.Progress filelock.BaseFileLock ipykernel.OutStream
    IPython.InteractiveShell IPython.ExitAutocall ipywidgets.IntProgress ipywidgets.FloatProgress ipywidgets.Output"""
)

register(
    {
        "_regex.Pattern": lambda it: made_of("pattern", sys.modules["regex"], it.pattern, it.flags, it.named_lists),
        "pydantic.TypeAdapter": fields("adapter", "_type", "_config"),  # Its schema has addresses in it.
        "jinja2.Environment": lambda environment: without(environment, "cache"),
    }
)


@adapts("ipywidgets.Widget")
def _widget(widget: Any) -> Breakdown:
    """By what the browser shows and sets, not by the channel that leads there."""
    names = {*widget.keys, "value", "label", "options"}
    return made_of("widget", **{name: getattr(widget, name, None) for name in sorted(names) if name[0] != "_"})

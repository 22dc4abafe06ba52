"""Libraries that keep a file's content and serve it again without opening the file."""

from __future__ import annotations

import linecache
import os
from typing import Any

from dscache.observe import wrappers
from dscache.observe.callers import Callers
from dscache.observe.events import before, report
from dscache.observe.recorder import Recorder
from dscache.observe.wrappers import Function


def _served(recorder: Recorder, path: str, is_current: bool) -> None:
    """Rows that were made from an old copy must not pass for those of the file as it is now."""
    if is_current:
        recorder.read("file", path)
    else:
        recorder.doubt(path)


def _lines_taken(recorder: Recorder, callers: Callers, filename: str, *_: Any, **__: Any) -> None:
    kept: Any = linecache.cache.get(filename, ())
    if len(kept) == 4 and kept[1] is not None and not callers.are_bystanders:
        size, modified, _, path = kept
        is_current = os.path.exists(path) and (size, modified) == (os.path.getsize(path), os.path.getmtime(path))
        _served(recorder, path, is_current)


def _template_taken(recorder: Recorder, _: Callers, template: Any) -> None:
    if os.path.isfile(template.filename):
        _served(recorder, template.filename, template.is_up_to_date)


def _watch_templates(get: Function) -> Function:
    def got(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        report(_template_taken, template := get(*args, **kwargs))
        return template

    return got


def _wrap_jinja(module: Any) -> None:
    for name in ("get_template", "select_template"):
        wrappers.wrap(module, f"Environment.{name}", _watch_templates)


WRAPPERS = {"linecache": lambda module: wrappers.wrap(module, "getlines", before(_lines_taken)), "jinja2": _wrap_jinja}

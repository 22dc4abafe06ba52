"""Adapters for widgets, progress bars, templates, parsers and other small libraries."""

from __future__ import annotations

import sys
import threading
from typing import Any

from dscache.keys.hash.adapters.base import adapts, fields, inert, made_of, normalizes, register, without
from dscache.keys.hash.breakdown import Breakdown
from dscache.keys.hash.slots import Absent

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
    """Hash a widget by the settings that the browser shows, not by its connection to the browser."""
    names = {*widget.keys, "value", "label", "options"}
    return made_of("widget", **{name: getattr(widget, name, None) for name in sorted(names) if name[0] != "_"})


@adapts("lark.Lark")
def _parser(parser: Any) -> Breakdown:
    """Hash a lark parser by its grammar. The states in its tables are numbered differently in each process."""
    rules = [(str(rule), rule.alias, rule.order, rule.options) for rule in parser.rules]
    terminals = sorted((it.name, it.pattern.to_regexp(), it.priority) for it in parser.terminals)
    options = {name: value for name, value in parser.options.options.items() if "path" not in name}
    return made_of("lark", rules, terminals, set(parser.lexer_conf.ignore), options)


@normalizes("tenacity.BaseRetrying")
def _attempts(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {"_local": threading.local()} if getattr(state.get("_local"), "__dict__", None) else {}


@normalizes("pydantic.Decorator")
def _validator(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {"cls_ref": Absent}  # It holds the address of the class.


@adapts("joblib.MemorizedFunc")
def _memorized(cached: Any) -> Breakdown:
    return made_of("memorized", cached.func, cached.ignore)


@adapts("rpds.HashTrieMap")
def _unordered_map(mapping: Any) -> Breakdown:
    """Hash a persistent map, as jsonschema uses, in sorted order. Its own order differs in each process."""
    return made_of("map", sorted(mapping.items(), key=lambda pair: repr(pair[0])))


@adapts("pydantic.ValidateCallWrapper")
def _validated(wrapper: Any) -> Breakdown:
    """Hash a function under pydantic's `validate_call`, without the module's namespace that the wrapper keeps."""
    function, config = wrapper.function, getattr(getattr(wrapper, "config_wrapper", None), "config_dict", None)
    parts = function, getattr(function, "__annotations__", None), config, getattr(wrapper, "validate_return", None)
    return made_of("validated", *parts)

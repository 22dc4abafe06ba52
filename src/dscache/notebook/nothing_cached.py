"""Words the message for a cached cell in which no step ran, from the calls that the cell did make."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Iterator, Sequence
from typing import Any

_MOST_CALLS = 5
_LOOK_ALIKES = ("map", "filter", "apply", "from_generator", "save_to_disk")


def nothing_cached(statements: list[ast.stmt], namespace: dict[str, Any], left_alone: Sequence[str]) -> str:
    """The message. `left_alone` has a phrase for each call that dscache met and left to `datasets`."""
    calls = list(dict.fromkeys(_calls(statements, namespace)))
    seen = [*left_alone, *([f"calls of {', '.join(calls[:_MOST_CALLS])}"] if calls else [])]
    return (
        f"Nothing in this cell went through dscache. It saw {'; '.join(seen) or 'no call'}. It caches the map, filter "
        "and from_generator calls that you or a library make on a dataset or a stream, and your save_to_disk calls."
    )


def _calls(nodes: Sequence[ast.AST], namespace: dict[str, Any]) -> Iterator[str]:
    """Yield the names that a cell calls outside its definitions. A `map` or the like comes with its object's type."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            continue
        yield from _calls(list(ast.iter_child_nodes(node)), namespace)
        match node:
            case ast.Call(func=ast.Attribute(value=ast.Name(id=owner), attr=name)) if owner in namespace:
                kind = f" (on a {type(namespace[owner]).__name__})" if name in _LOOK_ALIKES else ""
                yield f"{owner}.{name}{kind}"
            case ast.Call(func=ast.Attribute(attr=name)):
                yield name
            case ast.Call(func=ast.Name(id=name)) if name in _LOOK_ALIKES or not hasattr(builtins, name):
                yield f"Python's {name}" if hasattr(builtins, name) else name

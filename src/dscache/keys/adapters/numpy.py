"""Arrays count by their values and types, not by how they lie in memory."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

from dscache.keys import revisions
from dscache.keys.adapters.registry import BLOCK_BYTES, adapts, fields, made_of, register
from dscache.keys.breakdown import Breakdown, streamed

register(
    {
        "numpy.NpzFile": fields("npz", "zip"),
    }
)


@adapts("numpy.ndarray")
def _array(array: Any) -> Breakdown:
    numpy = sys.modules["numpy"]
    content = _values(numpy.asarray(array), numpy)
    if type(array) in (numpy.ndarray, numpy.memmap):
        return content
    mask = getattr(array, "_mask", None)
    if mask is None or _has_default_fill(array, numpy):
        return made_of("subclass", type(array), content, mask=mask)
    broken = made_of("subclass", type(array), content, mask=mask, fill_value=array._fill_value)
    return broken._replace(revision=revisions.WHOLE_VALUE)


def _values(array: Any, numpy: Any) -> Breakdown:
    try:
        head = f"ndarray {array.dtype.descr} {array.shape}"
    except ValueError:  # Its fields lie out of order, or overlap.
        return made_of(f"fields {array.dtype.names}", *(array[name] for name in array.dtype.names))
    if array.dtype.hasobject:
        return made_of(head, array.ravel().tolist())
    return streamed(head, (block.reshape(-1).view("u1") for block in in_blocks(array, numpy.ascontiguousarray)))


def _has_default_fill(array: Any, numpy: Any) -> bool:
    fill = getattr(array, "_fill_value", None)  # None until it is set or first used.
    return fill is None or bool(fill == numpy.ma.masked_all((), array.dtype).fill_value)


def in_blocks(array: Any, contiguous: Callable[[Any], Any]) -> Iterator[Any]:
    """An array or tensor in row order, a few MB at a time, so that a strided one is never copied whole."""
    if array.nbytes <= BLOCK_BYTES or not array.shape:
        yield from [contiguous(array)] if array.nbytes else []
    elif rows := BLOCK_BYTES * len(array) // array.nbytes:
        yield from (contiguous(array[start : start + rows]) for start in range(0, len(array), rows))
    else:
        for index in range(len(array)):
            yield from in_blocks(array[index, ...], contiguous)


@adapts("numpy.ufunc")
def _ufunc(ufunc: Any) -> Breakdown:
    return made_of("ufunc", ufunc.__name__, *filter(callable, gc.get_referents(ufunc)))

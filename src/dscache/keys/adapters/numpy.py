"""Arrays count by their values and types, not by how they lie in memory."""

from __future__ import annotations

import gc
import sys
from collections.abc import Callable, Iterator
from typing import Any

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
    head, plain = f"ndarray {array.dtype.descr} {array.shape}", numpy.asarray(array)
    if array.dtype.hasobject:
        content = made_of(head, plain.ravel().tolist())
    else:
        content = streamed(head, (block.reshape(-1).view("u1") for block in in_blocks(plain, numpy.ascontiguousarray)))
    if type(array) in (numpy.ndarray, numpy.memmap):
        return content
    return made_of("subclass", type(array), content, mask=getattr(array, "_mask", None))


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

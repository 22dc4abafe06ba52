"""What a function is called with: rows and batches that load columns on demand and note what was looked at."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Mapping, MutableMapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from dscache.tables import arrays, hf, media
from dscache.tables.source import Source

DELETED: Any = object()
LISTED = None  # Among the names that a call asked about: it listed them all.
BY_COLUMN = (None, "numpy", "torch", "tensorflow", "jax")  # Other formats take all columns at once.


class Slab(dict[str, tuple[Any, bytearray]]):
    """The rows of some calls. It maps each loaded column to its value for each call, and to who has read it."""

    def __init__(self, source: Source, spans: np.ndarray, offset: int, *, batched: bool, for_filter: bool) -> None:
        super().__init__()
        self.source, self.spans, self.batched, self.for_filter = source, spans, batched, for_filter
        self.starts, self.lengths = spans[:, 0] - offset, spans[:, 1] - spans[:, 0]
        self.rows, self.bounds = arrays.ranges(self.starts, self.lengths), arrays.running(self.lengths)
        self.asked: dict[int, set[str | None]] = {}
        self.format = source.format["_format_type"]
        self.placeholders = dict.fromkeys(source.features, DELETED)
        self._arrow: dict[str, list[pa.Array]] = {}
        self._formatter = self.format and hf.formatter(
            self.format, source.format["_format_kwargs"], source.dataset.features
        )

    def pieces(self, name: str) -> list[pa.Array]:
        """A column of the slab. Only a single, very large batch comes in more than one piece."""
        if name not in self._arrow:
            cuts = [slice(None)]
            if self.batched and len(self.spans) == 1:
                cuts = list(arrays.cuts(self.source.sizes([name], self.rows), arrays.JOIN_BYTES, len(self.rows)))
            self._arrow[name] = [self.source.take(name, self.rows[cut]) for cut in cuts]
        return self._arrow[name]

    def arrow(self, name: str, call: int) -> pa.Array | pa.ChunkedArray:
        pieces = self.pieces(name)
        return pa.chunked_array(pieces) if len(pieces) > 1 else pieces[0][self.bounds[call] : self.bounds[call + 1]]

    def __missing__(self, name: str) -> tuple[Any, bytearray]:
        feature = self.source.features[name]
        nested = pa.types.is_nested(arrays.plain(self.pieces(name)[0][:0]).type)
        if self.batched or self.format or hf.needs_decoding(feature) or (nested and not self.for_filter):
            values: Any = OnDemand(partial(self._load, name), watched=not self.for_filter, flat=not nested)
        else:
            values = _python(self.pieces(name)[0])
        return self.setdefault(name, (values, bytearray(len(self.spans))))

    def _load(self, name: str, call: int) -> Any:
        if self.format:
            return self._formatted([name], call)[name]
        values, feature = _python(self.arrow(name, call)), self.source.features[name]
        if hf.needs_decoding(feature):
            values = [None if value is None else hf.decode(feature, value) for value in values]
        return values if self.batched else values[0]

    def _formatted(self, names: list[str], call: int) -> Any:
        table = pa.table({name: self.arrow(name, call) for name in names})
        if self.batched or not self.for_filter:
            return self._formatter(table, query_type="batch" if self.batched else "row")
        batch = self._formatter.format_batch(table)  # As `Dataset.filter`, which takes its rows from batches.
        return {name: batch[name][0] for name in getattr(batch, "column_names", getattr(batch, "columns", batch))}

    def whole(self, names: tuple[str, ...] | None, call: int) -> Any:
        """A table, a frame or the output of a transform. We cannot see into those, so all columns count as read."""
        self.ask(call, LISTED if names is None else names[0])
        chosen = [name for name in self.source.features if names is None or name in names]
        for name in chosen:
            self[name][1][call] = 1
        return self._formatted(chosen, call)

    def ask(self, call: int, name: object) -> None:
        if name is LISTED or isinstance(name, str):
            self.asked.setdefault(call, set()).add(name)

    def on_demand(self) -> dict[str, OnDemand]:
        return {name: values for name, (values, _) in list(self.items()) if isinstance(values, OnDemand) and values}

    def release(self, calls: list[int]) -> None:
        for values in self.on_demand().values():
            for call in calls:
                values.pop(call, None)
                values.before.pop(call, None)


def _python(array: Any) -> list[Any]:
    quick = arrays.is_text(array.type) or (pa.types.is_integer(array.type) and not array.null_count)
    return list(array.to_numpy(zero_copy_only=False).tolist() if quick else array.to_pylist())


class OnDemand(dict[int, Any]):
    """Values that are costly to make or can be changed in place."""

    def __init__(self, load: Any, *, watched: bool, flat: bool) -> None:
        super().__init__()
        self._load, self._watched, self._flat = load, watched, flat
        self.before: dict[int, object] = {}

    def __missing__(self, call: int) -> Any:
        value = self[call] = self._load(call)
        if self._watched:
            self.before[call] = self._snapshot(value)
        return value

    def changed(self, call: int) -> bool:
        return self._snapshot(self[call]) != self.before[call]

    def _snapshot(self, value: Any) -> object:
        if self._flat and type(value) is list and not (value and isinstance(value[0], list | dict | None)):
            return value.copy()
        hasher = xxhash.xxh3_128()
        pickler = _Snapshot(SimpleNamespace(write=hasher.update), 4)
        pickler.fast = True
        pickler.dump(value)
        return hasher.digest()


class _Snapshot(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        if media.is_image(obj):
            return str, ((obj.mode, obj.size, obj.getpalette(), xxhash.xxh3_128_digest(obj.tobytes())),)
        if hasattr(obj, "__array__") and not isinstance(obj, type):
            array = np.asarray(hf.to_python(obj))
            content = array.tolist() if array.dtype.hasobject else xxhash.xxh3_128_digest(array.tobytes())
            return str, ((array.shape, content),)
        return str, (id(obj),)  # Dates, decimals and decoders cannot be changed.


class Tracked(MutableMapping[str, Any]):
    """A row, or a batch, as a mapping."""

    __slots__ = ()
    slab: Slab
    call: int
    edits: dict[str, Any] | None

    def __getitem__(self, name: str) -> Any:
        if self.edits and name in self.edits:
            if self.edits[name] is DELETED:
                raise KeyError(name)
            return self.edits[name]
        try:
            values, readers = self.slab[name]
        except KeyError:
            self.slab.ask(self.call, name)
            raise KeyError(name) from None
        call = self.call
        readers[call] = 1
        return values[call]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.edits is None:
            self.edits = {}  # type: ignore[misc]
        self.edits[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self[name] = DELETED

    def __contains__(self, name: object) -> bool:
        if self.edits and name in self.edits:
            return self.edits[name] is not DELETED  # type: ignore[index]
        self.slab.ask(self.call, name)
        return name in self.slab.placeholders

    def __iter__(self) -> Iterator[str]:
        self.slab.ask(self.call, LISTED)
        edits = self.edits or {}
        return iter([name for name in {**self.slab.placeholders, **edits} if edits.get(name) is not DELETED])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> Any:
        row: Any = type(self)(self.slab, self.call)  # type: ignore[call-arg]
        row.edits = self.edits and dict(self.edits)
        return row

    __copy__ = copy

    def __or__(self, other: Mapping[str, Any]) -> Any:
        return self.copy().__ior__(other)

    def __ror__(self, other: Mapping[str, Any]) -> Any:
        return {**other, **self}

    def __ior__(self, other: Mapping[str, Any]) -> Any:
        self.update(other)
        return self


class Row(Tracked):
    __slots__ = ("call", "edits", "slab")

    def __init__(self, slab: Slab, call: int) -> None:
        self.slab, self.call, self.edits = slab, call, None


class DictRow(Tracked, dict[str, Any]):  # type: ignore[misc]
    """For where `datasets` passes a real dict. Code in C that goes around our methods finds no values, and fails."""

    __slots__ = ("call", "edits", "slab")
    __hash__ = None

    def __init__(self, slab: Slab, call: int) -> None:
        _fill(self, slab.placeholders)
        self.slab, self.call, self.edits = slab, call, None


_fill: Any = dict.update

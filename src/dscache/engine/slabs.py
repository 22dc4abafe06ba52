"""The input of some calls: columns that are loaded on demand, with a note of which call looked at what."""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import ClassLabel, Value

from dscache.tables import arrays, hf, media
from dscache.tables.view import DatasetView


class _Absent:
    def __repr__(self) -> str:
        return "<a value that dscache loads on demand: pass dict(row) instead of the row>"


DELETED: Any = _Absent()  # Also what code in C finds, if it goes around the methods of a row.
LISTED = None  # Among the names that a call asked about: it listed them all.
BY_COLUMN = (None, "numpy", "torch", "tensorflow", "jax")  # Other formats take all columns at once.


class Slab(dict[str, tuple[Any, bytearray]]):
    """The rows of some calls. It maps each loaded column to its value for each call, and to who has read it."""

    def __init__(
        self,
        source: DatasetView,
        spans: np.ndarray,
        offset: int,
        heavy: Collection[str],
        *,
        batched: bool,
        for_filter: bool,
    ) -> None:
        """`heavy` columns are too large to hold for the whole slab."""
        super().__init__()
        self.source, self.spans, self.batched, self.for_filter = source, spans, batched, for_filter
        self.starts, self.lengths = spans[:, 0] - offset, spans[:, 1] - spans[:, 0]
        self.asked: dict[int, set[str | None]] = {}
        self.edits: dict[int, dict[str, Any]] = {}
        self.format = source.format["_format_type"]
        self.placeholders = dict.fromkeys(source.features, DELETED)
        self._heavy, self._bounds = heavy, arrays.running(self.lengths)
        self._held: dict[str, pa.Array] = {}
        options = source.format["_format_kwargs"]
        self._formatter = self.format and hf.formatter(self.format, options, source.dataset.features)

    def _whole_column(self, name: str) -> pa.Array:
        if name not in self._held:
            self._held[name] = self.source.take(name, arrays.ranges(self.starts, self.lengths))
        return self._held[name]

    def arrow(self, name: str, call: int) -> pa.Array | pa.ChunkedArray:
        """Only a very large batch comes in pieces."""
        if name not in self._heavy:
            return self._whole_column(name)[self._bounds[call] : self._bounds[call + 1]]
        rows = np.arange(self.starts[call], self.starts[call] + self.lengths[call])
        if not self.batched:
            return self.source.take(name, rows)
        cuts = arrays.cuts(self.source.sizes([name], rows), arrays.JOIN_BYTES, len(rows))
        pieces = [self.source.take(name, rows[cut]) for cut in cuts]
        return pieces[0] if len(pieces) == 1 else pa.chunked_array(pieces)

    def runs(self, name: str, calls: np.ndarray) -> Iterator[tuple[slice, pa.Array | pa.ChunkedArray]]:
        """A column for some calls, a few of those at a time."""
        if name not in self._heavy:
            column, rows = self._whole_column(name), (self._bounds[calls], self.lengths[calls])
            whole = column[self._bounds[calls[0]] : self._bounds[calls[-1] + 1]] if arrays.is_run(calls) else None
            yield slice(None), column.take(arrays.ranges(*rows)) if whole is None else whole
            return
        positions, bounds = arrays.ranges(self.starts[calls], self.lengths[calls]), arrays.running(self.lengths[calls])
        for cut in arrays.cuts(np.add.reduceat(self.source.sizes([name], positions), bounds[:-1])):
            if cut.stop - cut.start == 1:
                yield cut, self.arrow(name, calls[cut.start])
            else:
                yield cut, self.source.take(name, positions[bounds[cut.start] : bounds[cut.stop]])

    def _is_flat(self, name: str) -> bool:
        feature = self.source.features[name]
        return isinstance(feature, Value | ClassLabel) and not hf.needs_decoding(feature)

    def is_eager(self, name: str) -> bool:
        """Whether the values of a column are made for all calls at once. A filter's changes to them do not count."""
        if self.batched or self.format or name in self._heavy:
            return False
        return self._is_flat(name) or (self.for_filter and not hf.needs_decoding(self.source.features[name]))

    def __missing__(self, name: str) -> tuple[Any, bytearray]:
        if name not in self.placeholders:
            raise KeyError(name)
        values: Any = OnDemand(partial(self._load, name), watched=not self.for_filter, flat=self._is_flat(name))
        if self.is_eager(name):
            values = _python(self._whole_column(name))
        return self.setdefault(name, (values, bytearray(len(self.spans))))

    def _load(self, name: str, call: int) -> Any:
        if self.format:
            return self._formatted([name], call)[name]
        values, feature = _python(self.arrow(name, call)), self.source.features[name]
        if hf.needs_decoding(feature):
            values = [None if value is None else hf.decode(feature, value) for value in values]
        return values if self.batched else values[0]

    def _formatted(self, names: list[str], call: int) -> Any:
        table = pa.table({name: _as_stored(self.arrow(name, call), self.source.column(name).type) for name in names})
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

    def release(self, calls: Iterable[int]) -> None:
        """Forget the values of finished or failed calls, and what was done to them."""
        held: list[dict[int, Any]] = [
            found for values in self.on_demand().values() for found in (values, values.before)
        ]
        for call in calls if held or self.edits else ():
            for found in (*held, self.edits):
                found.pop(call, None)


def _as_stored(array: Any, kind: pa.DataType) -> Any:
    """A slice of an `Array2D` column has lost its type."""
    return kind.wrap_array(array) if array.type != kind and isinstance(kind, pa.ExtensionType) else array


def _python(array: Any) -> Any:
    quick = arrays.is_text(array.type) or (pa.types.is_integer(array.type) and not array.null_count)
    return array.to_numpy(zero_copy_only=False).tolist() if quick else array.to_pylist()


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
        now = self._snapshot(self[call])
        try:
            return now != self.before[call]
        except (ValueError, TypeError, RuntimeError):  # A list of plain values now holds an array.
            return True

    def _snapshot(self, value: Any) -> object:
        if self._flat and type(value) is list:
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

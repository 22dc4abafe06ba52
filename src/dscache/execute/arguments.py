"""The rows and batches that a function is called with, which load on demand and note what each call read or set."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import repeat
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import ClassLabel, Features, Value

from dscache.code.bytecode import only_subscripts
from dscache.execute.decoding import Decoding
from dscache.execute.read_ahead import ReadAhead
from dscache.step.sources.block import Block
from dscache.store.format import Signature
from dscache.tables import arrays, hf, media


class _Placeholder:
    """Stands in a row for a column that was deleted or is not loaded yet."""

    def __repr__(self) -> str:
        return "<a value that dscache loads on demand>"


DELETED: Any = _Placeholder()  # Also what code in C finds, if it goes around the methods of a row.
LISTED = None  # Among the names that a call asked about: it listed them all.
BY_COLUMN = (None, "numpy", "torch", "tensorflow", "jax")  # Other formats take all columns at once.


def is_about_placeholder(error: BaseException) -> bool:
    """Whether an error comes from C code, such as `pa.array([row])`, that found a placeholder in a row."""
    return isinstance(error, Exception) and (repr(DELETED) in str(error) or _Placeholder.__name__ in str(error))


class Inputs(dict[str, tuple[Any, bytearray]]):
    """Maps each loaded column of a block to its value for each call, and to a flag for each call that has read it."""

    def __init__(self, block: Block, ahead: ReadAhead, *, for_filter: bool) -> None:
        super().__init__()
        self.block, self.view, self.batched, self.for_filter = block, block.view, block.batched, for_filter
        self.asked: dict[int, set[str | None]] = {}
        self.edits: dict[int, dict[str, Any]] = {}
        self.decoding = Decoding(block, ahead)
        self.format = self.view.format["_format_type"]
        self.placeholders = dict.fromkeys(self.view.features, DELETED)
        options, self._features = self.view.format["_format_kwargs"], self.view.features | self.decoding.features
        self._formatter = self.format and hf.formatter(self.format, options, Features(self._features))

    def read_by(self, call: int) -> list[str]:
        return [name for name, (_, readers) in list(self.items()) if readers[call]]

    def signatures(self, calls: np.ndarray, accesses: int) -> Iterator[tuple[Signature, np.ndarray]]:
        """Group finished calls by the columns they read, and yield each signature with its places in `calls`."""
        readers = {name: np.frombuffer(seen, np.uint8)[calls] for name, (_, seen) in sorted(self.items())}
        labels = np.zeros(len(calls), np.int64)
        if self.asked:
            kinds: dict[frozenset[str | None], int] = {}
            asked = (frozenset(self.asked.get(call, ())) for call in calls.tolist())
            labels = np.array([kinds.setdefault(names, len(kinds)) for names in asked], np.int64)
        unnamed = np.zeros(len(calls), bool)
        if not self.decoding.columns.isdisjoint(readers):
            unnamed[:] = [self.decoding.saw_only_content(call, accesses) for call in calls.tolist()]
        for flags in (*readers.values(), unnamed):
            if flags.any() and not flags.all():
                labels = np.unique(labels * 2 + flags, return_inverse=True)[1]
        for _, places in arrays.groups(labels):
            read = tuple(name for name, flags in readers.items() if flags[places[0]])
            by_content = tuple(name for name in read if unnamed[places[0]] and name in self.decoding.columns)
            signature = self._signature(read, self.asked.get(int(calls[places[0]]), set()))
            yield replace(signature, by_content=by_content), places

    def _signature(self, read: tuple[str, ...], asked: set[str | None]) -> Signature:
        if not read:  # It may draw a random number or ask a server, so the whole row tells it from other calls.
            return Signature(tuple(sorted(self.view.features)), (), True)
        if LISTED in asked:
            return Signature(read, (), True)
        return Signature(read, tuple(sorted(name for name in asked if name is not None and name not in read)), False)

    def _is_flat(self, name: str) -> bool:
        feature = self.view.features[name]
        return isinstance(feature, Value | ClassLabel) and not hf.needs_decoding(feature)

    def is_eager(self, name: str) -> bool:
        """Whether a column is loaded for all calls at once, which is safe if no change in place can count."""
        if self.batched or self.format or name in self.block.heavy:
            return False
        return self._is_flat(name) or (self.for_filter and not hf.needs_decoding(self.view.features[name]))

    def __missing__(self, name: str) -> tuple[Any, bytearray]:
        if name not in self.placeholders:
            raise KeyError(name)
        values: Any = LazyValues(partial(self._load, name), watched=not self.for_filter, flat=self._is_flat(name))
        if self.is_eager(name):
            values = _python(self.block.column(name))
        return self.setdefault(name, (values, bytearray(len(self.block))))

    def _load(self, name: str, call: int) -> Any:
        if self.format:
            return self._formatted([name], call)[name]
        values, feature = _python(self.block.arrow(name, call)), self._features[name]
        if hf.needs_decoding(feature):
            with self.decoding.of([name], call):
                values = [None if value is None else hf.decode(feature, value) for value in values]
        return values if self.batched else values[0]

    def _formatted(self, names: list[str], call: int) -> Any:
        table = pa.table(
            {name: _as_stored(self.block.in_place(name, call), self.view.column(name).type) for name in names}
        )
        with self.decoding.of(names, call):
            if self.batched or not self.for_filter:
                return self._formatter(table, query_type="batch" if self.batched else "row")
            batch = self._formatter.format_batch(table)  # As `Dataset.filter`, which takes its rows from batches.
        return {name: batch[name][0] for name in getattr(batch, "column_names", getattr(batch, "columns", batch))}

    def whole(self, names: tuple[str, ...] | None, call: int) -> Any:
        """Build a call's argument as a table, a frame or a transform's output. All columns then count as read."""
        self.ask(call, LISTED if names is None else names[0])
        chosen = [name for name in self.view.features if names is None or name in names]
        for name in chosen:
            self[name][1][call] = 1
        return self._formatted(chosen, call)

    def ask(self, call: int, name: object) -> None:
        """Note that a call asked whether a column exists, or with `LISTED` that it listed all columns."""
        if name is LISTED or isinstance(name, str):
            self.asked.setdefault(call, set()).add(name)

    def on_demand(self) -> dict[str, LazyValues]:
        return {name: values for name, (values, _) in list(self.items()) if isinstance(values, LazyValues) and values}

    def release(self, calls: Iterable[int]) -> None:
        """Free the values that finished or failed calls were given, and their edits to them."""
        loaded = self.on_demand().values()
        for call in calls if loaded or self.edits or self.decoding.files else ():
            for values in loaded:
                values.forget(call)
            self.edits.pop(call, None)
            self.decoding.files.pop(call, None)


def _as_stored(array: Any, kind: pa.DataType) -> Any:
    """Give a slice of an extension column, such as an `Array2D`, the type that slicing has dropped."""
    return kind.wrap_array(array) if array.type != kind and isinstance(kind, pa.ExtensionType) else array


def _python(array: Any) -> Any:
    quick = arrays.is_text(array.type) or (pa.types.is_integer(array.type) and not array.null_count)
    return array.to_numpy(zero_copy_only=False).tolist() if quick else array.to_pylist()


class LazyValues(dict[int, Any]):
    """A column's values by call, each made on first use and fingerprinted so that a change in place can be seen."""

    def __init__(self, load: Any, *, watched: bool, flat: bool) -> None:
        super().__init__()
        self._load, self._watched, self.is_flat = load, watched, flat
        self.before: dict[int, object] = {}
        self.frames: dict[int, dict[int, tuple[int, object]]] = {}

    def __missing__(self, call: int) -> Any:
        value = self[call] = self._load(call)
        if self._watched:
            self.frames[call] = {}
            self.before[call] = self._snapshot(value, call)
        return value

    def forget(self, call: int) -> None:
        for held in (self, self.before, self.frames):
            held.pop(call, None)

    def changed(self, call: int) -> bool:
        now = self._snapshot(self[call], call)
        try:
            return now != self.before[call]
        except (ValueError, TypeError, RuntimeError):  # A list of plain values now holds an array.
            return True

    def _snapshot(self, value: Any, call: int) -> object:
        if self.is_flat and type(value) is list:
            return value.copy()
        hasher = xxhash.xxh3_128()
        pickler = _ValueHasher(SimpleNamespace(write=hasher.update), 4)
        pickler.fast, pickler.frames = True, self.frames[call]
        pickler.dump(value)
        return hasher.digest()


class _ValueHasher(pickle.Pickler):
    """Pickles a value into a hash, to see later whether the function changed it in place."""

    frames: dict[int, tuple[int, object]]  # By an image's id: the frame that it was first on, and what that showed.

    def _shown(self, image: Any) -> object:
        """Digest an image's pixels on its first seen frame, so that seeking or closing it is no change."""
        frame, shown = self.frames.get(id(image), (image.tell(), None))
        with suppress(ValueError):  # It is closed.
            if image.tell() == frame:
                shown = image.mode, image.size, image.getpalette(), media.digest_pixels(image)
                self.frames.setdefault(id(image), (frame, shown))
        return shown

    def reducer_override(self, obj: Any) -> Any:
        if obj is str:
            return NotImplemented
        if media.is_image(obj):
            return str, (self._shown(obj),)
        if hasattr(obj, "__array__") and not isinstance(obj, type):
            array = np.asarray(hf.to_python(obj))
            if array.dtype.hasobject:
                return str, ((array.shape, array.tolist()),)
            in_memory_order = array.ravel("K").view(np.uint8)  # That copies nothing, even if the axes are swapped.
            return str, ((array.shape, array.strides, xxhash.xxh3_128_digest(in_memory_order.data)),)
        return str, (id(obj),)  # Dates, decimals and decoders cannot be changed.


class Tracked(MutableMapping[str, Any]):
    """A row or a batch, as a mapping that notes which columns are read, set and deleted."""

    __slots__ = ()
    inputs: Inputs
    call: int
    edits: dict[str, Any] | None

    def __getitem__(self, name: str) -> Any:
        if self.edits and name in self.edits:
            if self.edits[name] is DELETED:
                raise KeyError(name)
            return self.edits[name]
        try:
            values, readers = self.inputs[name]
        except KeyError:
            self.inputs.ask(self.call, name)
            raise KeyError(name) from None
        call = self.call
        readers[call] = 1
        return values[call]

    def __setitem__(self, name: str, value: Any) -> None:
        if self.edits is None:
            self.edits = self.inputs.edits[self.call] = {}
        self.edits[name] = value

    def __delitem__(self, name: str) -> None:
        if name not in self:
            raise KeyError(name)
        self[name] = DELETED

    def __contains__(self, name: object) -> bool:
        if self.edits and name in self.edits:
            return self.edits[name] is not DELETED
        self.inputs.ask(self.call, name)
        return name in self.inputs.placeholders

    def __iter__(self) -> Iterator[str]:
        self.inputs.ask(self.call, LISTED)
        edits = self.edits or {}
        return iter([name for name in {**self.inputs.placeholders, **edits} if edits.get(name) is not DELETED])

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __repr__(self) -> str:
        return repr(dict(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self.items()),)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def copy(self) -> Any:
        row: Any = type(self)(self.inputs, self.call)  # type: ignore[call-arg]
        row.edits = dict(self.edits or {})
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
    __slots__ = ("call", "edits", "inputs")

    def __init__(self, inputs: Inputs, call: int) -> None:
        self.inputs, self.call, self.edits = inputs, call, None


class DictRow(Tracked, dict[str, Any]):  # type: ignore[misc]
    """A tracked row that is a real dict, as `datasets` passes in places. C code needs it `filled`."""

    __slots__ = ("call", "edits", "inputs")
    __hash__ = None

    def __init__(self, inputs: Inputs, call: int) -> None:
        _fill(self, inputs.placeholders)
        self.inputs, self.call, self.edits = inputs, call, None


_fill: Any = dict.update


def filled(row: Tracked) -> Tracked:
    """Load all of a `DictRow`'s values into the dict itself, where C code looks. All its columns then count as read."""
    if isinstance(row, DictRow):
        _fill(row, list(row.items()))
    return row


def tracked_rows(inputs: Inputs, start: int = 0) -> Iterator[Tracked]:
    make: Callable[[Inputs, int], Tracked] = (
        DictRow if inputs.format or (inputs.for_filter and not inputs.batched) else Row
    )
    return map(make, repeat(inputs), range(start, len(inputs.block)))


def subscripts_of(function: Any) -> tuple[str, ...]:
    """The columns that a function takes from its row, if its code shows that it does nothing else with it."""
    return only_subscripts(function.__code__) if type(function) is FunctionType else ()


def plain_rows(function: Any, inputs: Inputs) -> Iterator[dict[str, Any]] | None:
    """The block's rows as quick plain dicts, or None unless the function's code shows every use of its row."""
    names = subscripts_of(function)
    if not names or not all(name in inputs.placeholders and inputs.is_eager(name) for name in names):
        return None
    for name in names:
        inputs[name][1][:] = b"\1" * len(inputs.block)
    if len(names) == 1:
        return ({name: value} for value in inputs[name][0])
    return map(dict, map(zip, repeat(names), zip(*(inputs[name][0] for name in names))))

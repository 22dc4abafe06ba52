"""The rows that `save_to_disk` is given, as stretches whose sizes and files are known before anything is read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, IterableDataset, Value

from dscache.errors import BadValue
from dscache.tables import arrays, encode, hf, media, widen
from dscache.tables.buffers import fill
from dscache.tables.view import DatasetView

Columns = dict[str, pa.Array]
Features = dict[str, hf.Feature]


@dataclass(frozen=True)
class Stretch:
    features: Features
    first: int
    sizes: np.ndarray  # Without the files.
    paths: list[tuple[int, str]]  # By row of the stretch.
    take: Callable[[np.ndarray], Columns]
    identity: str | None = None  # Stands for the whole source, so that the rows need no hashing.


class Feed:
    """One split."""

    def __init__(self, rows: Any, split: str | None, features: Features | None) -> None:
        self.rows, self.split = rows, split
        self.length = len(rows) if isinstance(rows, Sized) and not isinstance(rows, IterableDataset) else None
        declared = rows.features if isinstance(rows, Dataset | IterableDataset) else None
        self.features: Features = dict(features or declared or {})
        self._closed = bool(self.features)
        self.hints: Features = {}  # For columns whose values cannot tell their feature.
        if isinstance(rows, Dataset) and set(self.features) != set(rows.column_names):
            raise BadValue(
                f"features= has {list(self.features)}, but the dataset has {rows.column_names}. Name the same columns."
            )

    def stretches(self) -> Iterator[Stretch]:
        return self._of_dataset(DatasetView(self.rows)) if isinstance(self.rows, Dataset) else self._of_iterable()

    def _of_dataset(self, source: DatasetView) -> Iterator[Stretch]:
        identity = source.identity if len(source.segments) == len(source.features) else None

        def cast(name: str, array: pa.Array) -> pa.Array:
            try:
                return (
                    array
                    if source.features[name] == self.features[name]
                    else widen.cast(array, source.features[name], self.features[name])
                )
            except encode.ERRORS as error:
                raise BadValue(f"The column {name!r} cannot be stored as {self.features[name]}: {error}") from error

        def take(first: int, rows: np.ndarray, names: Iterable[str] = self.features) -> Columns:
            return {name: cast(name, source.take(name, rows + first)) for name in names}

        def count(name: str, array: pa.Array) -> np.ndarray:
            return media.count_paths(cast(name, array), self.features[name])

        for first in range(0, source.rows, arrays.BLOCK_ROWS):
            rows, paths = np.arange(first, min(first + arrays.BLOCK_ROWS, source.rows)), []
            for name in [name for name, feature in self.features.items() if media.holds(feature)]:
                backed = np.flatnonzero(source.column(name).measure(source.underlying(rows), partial(count, name)))
                for cut in arrays.cuts(source.sizes([name], rows[backed])):
                    found = media.paths(take(first, backed[cut], [name])[name], self.features[name])
                    paths += [(int(backed[cut][row]), path) for row, path in found]
            yield Stretch(
                self.features, first, source.sizes(source.features, rows), paths, partial(take, first), identity
            )

    def _of_iterable(self) -> Iterator[Stretch]:
        rows, first = iter(_undecoded(self.rows)), 0
        while len((buffer := fill(rows, first)).weights):
            count = len(buffer.weights)
            if buffer.weights[-1] > arrays.ROW_BYTES:  # Such a row ends its buffer. Arrow would hang on it.
                buffer = buffer._replace(
                    columns={name: [*values[:-1], None] for name, values in buffer.columns.items()}
                )
            encode.refuse_other_columns(buffer.columns, self.features if self._closed else None)
            names = {**self.features, **buffer.columns}
            columns = {name: self._encode(name, buffer.columns.get(name, [None] * count), first) for name in names}
            sizes = sum(map(arrays.sizes, columns.values()), np.zeros(count, np.int64))
            sizes = np.where(buffer.weights > arrays.ROW_BYTES, buffer.weights, sizes)
            paths = [found for name, array in columns.items() for found in media.paths(array, self.features[name])]
            del buffer
            yield Stretch(dict(self.features), first, sizes, paths, partial(_take, columns))
            first += count

    def _encode(self, name: str, values: list[Any], first: int) -> pa.Array:
        """Widens the column's feature as far as these values need."""
        try:
            if self._closed or name in self.hints:
                self.features[name] = feature = self.hints.get(name) or self.features[name]
                return encode.encode_as(values, feature)
            use_json, before = hf.Json is not None, self.features.get(name, Value("null"))
            array, feature = encode.Inference(strict=False, use_json=use_json).build(values)
            self.features[name] = widen.widen(before, feature, use_json=use_json)
            return widen.convert(array, feature, self.features[name])
        except encode.ERRORS as error:
            raise BadValue(
                f"The column {name!r} cannot be stored, somewhere from row {first} to row {first + len(values) - 1}: "
                f"{error}. Give values of one type, or pass features= that fit."
            ) from error


def _take(columns: Columns, rows: np.ndarray) -> Columns:
    return {name: arrays.Column([array], array.type).take(rows) for name, array in columns.items()}


def _undecoded(rows: Any) -> Iterable[Mapping[str, Any]]:
    """Decoding an image only to encode it again would lose quality."""
    if isinstance(rows, IterableDataset):
        rows = rows.with_format(None)
        if rows.features and media.holds(dict(rows.features)):
            rows = rows.decode(False)
    return rows  # type: ignore[no-any-return]

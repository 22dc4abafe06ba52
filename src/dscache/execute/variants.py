"""Converts output values to record batches, keeping each value in the type that it would have had alone.

A column's values of one type are a variant, and each variant is a column of the chunk.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import List, Value

from dscache.errors import BadValue
from dscache.store.format import SHAPE, Legend, Shape, short_id
from dscache.tables import arrays, encode, hf, widen
from dscache.tables.column import Column
from dscache.tables.encode import Converted, Encoded, Inference, Mixed, Values, weights_of

COMPACT = {"input_ids": "int32", "attention_mask": "int8", "token_type_ids": "int8", "special_tokens_mask": "int8"}
MOST_KINDS = 16  # Beyond this, as with dicts that count words, one variant takes all.
SameType = tuple[np.ndarray, Encoded, bool]  # Rows, their values, and whether those came with a type.


class VariantBuilder:
    """Builds the record batches of some outputs, and the legend of their shapes and variants."""

    def __init__(self, features: Any, *, use_json: bool) -> None:
        self._features, self._use_json = features or {}, use_json
        self.legend: Legend = {"shapes": {}, "variants": {}}
        self.use_json: bool | None = None

    def batches(self, shape: Shape, columns: dict[str, Values], weights: np.ndarray) -> list[pa.RecordBatch]:
        """Convert output rows to record batches.

        `columns` has values for the keys of `shape` that are not passed on from the input, and `weights` has the bytes
        of each row.
        """
        if len(weights) and weights.sum() <= arrays.JOIN_BYTES // 2:
            return self._batches(shape, columns, len(weights))
        cuts = arrays.cuts(weights, arrays.JOIN_BYTES // 2, len(weights))
        parts = (({name: values[cut] for name, values in columns.items()}, cut.stop - cut.start) for cut in cuts)
        return [batch for part, rows in parts for batch in self._batches(shape, part, rows)]

    def _batches(self, shape: Shape, columns: dict[str, Values], rows: int) -> list[pa.RecordBatch]:
        stored: dict[str, pa.Array] = {}
        choices: dict[str, np.ndarray] = {}
        labels = np.zeros(rows, np.int64)
        for name, values in columns.items():
            variants = self._variants(name, values)
            choices[name] = np.zeros(rows, np.int64)
            for variant, pieces in variants.items():
                stored[str(variant)] = arrays.interleave(pieces, rows, pieces[0][1].type)
                for places, _ in pieces:
                    choices[name][places] = variant
            if len(variants) > 1:
                labels = labels * len(variants) + np.unique(choices[name], return_inverse=True)[1]
                labels = np.unique(labels, return_inverse=True)[1]
        shapes = np.zeros(rows, np.int64)
        for _, places in arrays.groups(labels):
            chosen = (
                e._replace(variant=str(choices[e.name][places[0]])) if e.name in columns else e for e in shape.keys
            )
            shapes[places] = self._register("shapes", replace(shape, keys=tuple(chosen)).to_json())
        return list(pa.table({**stored, SHAPE: pa.array(shapes)}).to_batches())

    def _register(self, table: str, entry: list[Any]) -> int:
        number = short_id(entry)
        self.legend[table][str(number)] = entry
        return number

    def _variants(self, name: str, values: Values) -> dict[int, list[tuple[np.ndarray, pa.Array]]]:
        variants: dict[int, list[tuple[np.ndarray, pa.Array]]] = {}
        try:
            for places, (array, feature), typed in self._alike(name, values):
                variant = self._register("variants", [name, hf.dump_feature(feature), typed])
                variants.setdefault(variant, []).append((places, array))
        except encode.ERRORS as error:
            wanted = f" as {self._features[name]}" if name in self._features else ""
            raise BadValue(
                f"The column {name!r} cannot be stored{wanted}: {error}. Return numbers, strings, bytes, arrays, "
                "images, or lists and dicts of those, or pass features= that fit."
            ) from error
        return variants

    def _alike(self, name: str, values: Values) -> Iterator[SameType]:
        everyone, feature = np.arange(len(values)), self._features.get(name)
        if isinstance(values, pa.ChunkedArray):
            feature = hf.feature_of(values.type) if feature is None else feature
            array = arrays.join(values.chunks)
            same = array.type == hf.arrow_type(feature) and name not in self._features
            array = array if same else widen.cast(array, hf.feature_of(array.type), feature)
            yield everyone, Encoded(array, feature), True
        else:
            try:
                yield everyone, *self._encode(name, values, strict=True)
            except Mixed:
                if feature is not None:
                    raise
                yield from self._by_kind(name, values)

    def _by_kind(self, name: str, values: Values) -> Iterator[SameType]:
        kinds: dict[object, list[int]] = {}
        for place, value in enumerate(values):
            kinds.setdefault((encode.kind_of(value), name in COMPACT and _overflows(name, value)), []).append(place)
        for places in kinds.values() if len(kinds) <= MOST_KINDS else [list(range(len(values)))]:
            yield np.array(places), *self._encode(name, [values[place] for place in places], strict=False)

    def _encode(self, name: str, values: Values, *, strict: bool) -> tuple[Encoded, bool]:
        inference = Inference(strict=strict, use_json=self._use_json)
        encoded = encode.encode_column(values, self._features.get(name), inference)
        self.use_json = self._use_json if inference.mixed else self.use_json
        if name in COMPACT and name not in self._features and (feature := _compact(encoded.feature, COMPACT[name])):
            try:
                encoded = Encoded(encoded.array.cast(hf.arrow_type(feature)), feature)
            except pa.ArrowInvalid:
                if strict:
                    raise Mixed from None
        return encoded, inference.typed


def _compact(feature: hf.Feature, dtype: str, depth: int = 0) -> hf.Feature | None:
    """The feature with the smaller integers that `datasets` gives a tokenizer's columns, or None if not int64."""
    if isinstance(feature, List) and depth < 2:
        inner = _compact(feature.feature, dtype, depth + 1)
        return inner and List(inner)
    return Value(dtype) if feature == Value("int64") else None


def _overflows(name: str, value: Any) -> bool:
    try:
        return bool((np.asarray(value).astype(COMPACT[name]) != value).any())
    except encode.ERRORS:
        return False


def weights(columns: dict[str, Values], rows: int) -> np.ndarray:
    """About how many bytes each output row will take in Arrow."""
    return sum((_weights_of_column(column, rows) for column in columns.values()), np.zeros(rows, np.int64))


def _weights_of_column(values: Values, rows: int) -> np.ndarray:
    if isinstance(values, Converted):
        values = values.pieces
        if (size := values.get_total_buffer_size()) < arrays.BLOCK_BYTES:  # Short texts need no weight each.
            return np.full(rows, size // max(rows, 1), np.int64)
    if isinstance(values, pa.ChunkedArray):
        return Column.of(values.chunks, values.type).measure(np.arange(rows))
    return weights_of(values)

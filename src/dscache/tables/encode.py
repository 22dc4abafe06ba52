"""Converts Python values to Arrow a column at a time, never changing one to suit its neighbours, and sizes them."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from datasets import ClassLabel, Image, LargeList, List, Value

from dscache.errors import BadValue
from dscache.tables import arrays, hf, media

NoneType = type(None)
Values = Any  # A list, `Converted`, or an array whose first axis counts the values.
ERRORS = (TypeError, ValueError, OverflowError, KeyError, AttributeError, pa.ArrowException)
_SCALARS = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}
_LISTS = {list, tuple, set, frozenset}
_NO_NUMBERS = (str, bytes, list, dict)
NUMBER_BYTES = 8


class Converted(Sequence[Any]):
    """Texts that went to Arrow early but still read like a list. Unlike a returned Arrow array, they fix no type."""

    def __init__(self, pieces: pa.ChunkedArray) -> None:
        self.pieces = pieces

    @classmethod
    def joined(cls, parts: list[Any]) -> Converted | None:
        """Join several `Converted` into one. None unless all the parts are converted, and to one type."""
        if not all(type(part) is cls and part.pieces.type == parts[0].pieces.type for part in parts):
            return None
        return cls(pa.chunked_array([piece for part in parts for piece in part.pieces.chunks], parts[0].pieces.type))

    def __len__(self) -> int:
        return len(self.pieces)

    def __getitem__(self, place: Any) -> Any:
        return Converted(self.pieces[place]) if isinstance(place, slice) else self.pieces[place].as_py()

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(piece.to_pylist() for piece in self.pieces.chunks)


class Mixed(ValueError):
    """Raised when the values of a column do not have one type."""


class Encoded(NamedTuple):
    """An Arrow array with its feature."""

    array: pa.Array  # Values that were `Converted` stay in their pieces.
    feature: hf.Feature


class Inference:
    """Builds arrays of the type that the values have.

    A strict one refuses values of different types. Otherwise ints join floats, and what still differs becomes JSON
    or, without `use_json`, a struct with all the keys.
    """

    def __init__(self, *, strict: bool, use_json: bool = False) -> None:
        self.strict, self.use_json = strict, use_json
        self.typed = False  # The values had a dtype, which holds even where they are empty.
        self.mixed = False  # `use_json` made a difference.

    def build(self, values: Values, depth: int = 0) -> Encoded:
        """Convert values to an array of the type that they have.

        `depth` is below 2 where `datasets` recognises images: at the top, and inside one list. Deeper down, images
        become plain dicts as in `datasets`, unless one is only a path, which a save has to embed.
        """
        if isinstance(values, np.ndarray):
            return self._from_array(values) if is_numeric(values) else self.build(_items(values), depth)
        if isinstance(values, Converted):
            return Encoded(values.pieces, hf.feature_of(values.pieces.type))
        if (texts := _texts(values)) is not None:
            return Encoded(texts, Value("string"))
        kinds = set(map(type, values))
        nulls = _nulls(values) if NoneType in kinds else None
        kinds.discard(NoneType)
        if not kinds:
            return Encoded(pa.nulls(len(values)), Value("null"))
        if len(kinds) == 1 and (kind := next(iter(kinds))) in _SCALARS:
            return _scalars(values, kind)
        if kinds <= _LISTS:
            return self._from_lists(values, nulls, depth)
        if kinds == {dict}:
            return self._from_dicts(values, nulls)
        present = [value for value in values if value is not None]
        if all(map(media.is_image, present)):
            stored = [media.encode(value, Image()) for value in values]
            if depth < 2 or any(value and value["bytes"] is None for value in stored):
                return Encoded(pa.array(stored, media.STORAGE), Image())
            return self.build(stored, depth)
        if any(map(media.is_decoder_type, kinds)):
            return self._from_decoders(values)
        if kinds == {np.ndarray} and all(map(is_numeric, present)) and len(set(map(kind_of, present))) == 1:
            return self._from_arrays(present, nulls)
        simpler = [simplified(value) for value in values]
        if any(new is not old for new, old in zip(simpler, values)):
            return self.build(simpler, depth)
        return self._from_others(values, present, depth)

    def _from_array(self, values: np.ndarray) -> Encoded:
        self.typed = True
        array = pa.array(values.astype(values.dtype.newbyteorder("="), copy=False).reshape(-1))
        for axis in range(values.ndim - 1, 0, -1):
            array = arrays.nest(array, np.arange(np.prod(values.shape[:axis]) + 1) * values.shape[axis])
        return Encoded(array, hf.feature_of(array.type))

    def _from_arrays(self, present: list[np.ndarray], nulls: np.ndarray | None) -> Encoded:
        flat = present[0].reshape(-1) if len(present) == 1 else np.concatenate(present, axis=None)
        array, shapes = self._from_array(flat).array, np.array([value.shape for value in present], np.int64)
        for axis in range(shapes.shape[1] - 1, 0, -1):
            array = arrays.nest(array, arrays.running(np.repeat(shapes[:, axis], shapes[:, :axis].prod(axis=1))))
        lengths = np.zeros(len(present) if nulls is None else len(nulls), np.int64)
        lengths[slice(None) if nulls is None else ~nulls] = shapes[:, 0]
        array = arrays.nest(array, arrays.running(lengths), nulls)
        return Encoded(array, hf.feature_of(array.type))

    def _from_lists(self, values: list[Any], nulls: np.ndarray | None, depth: int) -> Encoded:
        items, offsets = flatten(values if nulls is None else [value or () for value in values])
        inner = self.build(items, depth + 1)
        return Encoded(arrays.nest(inner.array, offsets, nulls), List(inner.feature))

    def _from_dicts(self, values: list[Any], nulls: np.ndarray | None) -> Encoded:
        present = values if nulls is None else [value for value in values if value is not None]
        names = dict.fromkeys(chain.from_iterable(present))
        if wrong := [name for name in names if not isinstance(name, str)]:
            raise TypeError(f"a dict has the key {wrong[0]!r}, and only strings can be keys")
        if set(map(len, present)) != {len(names)} and (text := self._mix(values)):
            return text
        fields = {name: self.build([value.get(name) if value else None for value in values], 2) for name in names}
        array = arrays.struct(
            {name: field.array for name, field in fields.items()},
            np.zeros(len(values), bool) if nulls is None else nulls,
        )
        return Encoded(array, {name: field.feature for name, field in fields.items()})

    def _from_decoders(self, values: list[Any]) -> Encoded:
        """Convert audio or video decoders. Among them there may be dicts, with samples or with `bytes` and a `path`."""
        others = [value for value in values if value is not None and not media.is_decoder(value)]
        if others and (self.strict or not all(isinstance(value, Mapping) for value in others)):
            raise Mixed(f"it mixes decoders and {type(others[0]).__name__}")
        values = [media.encode_decoder(value) if media.is_decoder(value) else value for value in values]
        feature, *features = (value.feature for value in values if isinstance(value, media.EncodedDecoder))
        for other in features:
            if (both := media.joined(feature, other)) is None:
                raise Mixed(f"it mixes {feature} and {other}")
            feature = both
        return Encoded(pa.array([media.encode(value, feature) for value in values], media.STORAGE), feature)

    def _from_others(self, values: list[Any], present: list[Any], depth: int) -> Encoded:
        if not self.strict and any(map(_is_nan, present)) and any(isinstance(v, _NO_NUMBERS) for v in present):
            return self.build([None if _is_nan(value) else value for value in values], depth)
        kinds = set(map(kind_of, present))
        self.typed |= isinstance(present[0], np.generic)
        if len(kinds) > 1 and self.strict:
            raise Mixed
        if len(kinds) > 1 and any(isinstance(value, np.ndarray | np.generic) for value in present):
            return self.build([value.tolist() if hasattr(value, "tolist") else value for value in values], depth)
        if len(kinds) == 1 or kinds == {int, float}:
            array = pa.array(values)
            return Encoded(array, hf.feature_of(array.type))
        if text := self._mix(values):
            return text
        raise Mixed(f"it mixes {' and '.join(sorted({type(value).__name__ for value in present}))}")

    def _mix(self, values: list[Any]) -> Encoded | None:
        if self.strict:
            raise Mixed
        self.mixed = True
        try:
            return Encoded(to_json(values), hf.Json()) if self.use_json else None
        except (TypeError, ValueError):
            return None


def _texts(values: list[Any]) -> pa.Array | None:
    if len(values) and type(values[0]) is str:
        with suppress(*ERRORS):  # Arrow checks that all are text as it goes, which saves a pass.
            if isinstance(array := pa.array(values), pa.StringArray):
                return array
    return None


def convert_texts(values: list[Any]) -> Converted | None:
    """Convert texts, or lists of texts, early. None for other values, which Arrow might not give back unchanged."""
    first = values[0] if values else None
    if type(first) is list and first and type(first[0]) is str and set(map(type, values)) == {list}:
        words, offsets = flatten(values)
        array = None if (inner := _texts(words)) is None else arrays.nest(inner, offsets)
    else:
        array = _texts(values)
    return None if array is None else Converted(pa.chunked_array([array]))


def _scalars(values: list[Any], kind: type) -> Encoded:
    try:
        array = pa.array(values, _SCALARS[kind])
    except OverflowError:
        array = pa.array(values, pa.uint64())
    return Encoded(array, Value(str(array.type).replace("double", "float64")))


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and value != value


def _nulls(values: list[Any]) -> np.ndarray:
    return np.array([value is None for value in values], bool)


def flatten(lists: list[Any]) -> tuple[list[Any], np.ndarray]:
    items: list[Any] = []
    for value in lists:
        items.extend(value)
    return items, arrays.running(np.fromiter(map(len, lists), np.int64, len(lists)))


def is_numeric(array: np.ndarray) -> bool:
    return array.ndim > 0 and array.dtype.kind in "biufmM" and not isinstance(array, np.ma.MaskedArray)


def _items(array: np.ndarray) -> list[Any]:
    return list(array.tolist())


def simplified(value: Any) -> Any:
    """Turn a tensor into an array, any mapping into a dict, and a subclass of a plain type into that type."""
    if value is None or type(value) in _SCALARS or type(value) in _LISTS or type(value) is dict:
        return value
    if isinstance(value, np.ndarray):
        return value[()] if not value.ndim else np.asarray(value) if is_numeric(value) else _items(value)
    if media.is_image(value):
        return media.encode(value, Image())
    if isinstance(value, pa.Scalar):
        return value.as_py()
    if type(value).__name__ == "NAType":  # pandas.NA
        return None
    for base, convert in _BASES:
        if isinstance(value, base):
            return convert(value)
    return value if isinstance(value, np.generic) else hf.to_python(value)


_BASES: list[tuple[Any, Any]] = [
    (str, str.__str__),
    (bytes | bytearray | memoryview, bytes),
    (int, int),
    (float, float),
    (Mapping, dict),
    (list | tuple | range, list),
]


def kind_of(value: Any) -> object:
    """A key that is equal for values that can share an Arrow array and come back as they were."""
    if isinstance(value, list | tuple):
        kinds = set(map(type, value))
        return list, frozenset(kinds if kinds <= _SCALARS.keys() else map(kind_of, value))
    if isinstance(value, Mapping) and not media.is_decoder(value):
        return dict, frozenset((name, kind_of(item)) for name, item in value.items())
    if hasattr(value, "dtype") and hasattr(value, "ndim"):
        return str(value.dtype), value.ndim
    return (datetime, str(value.tzinfo)) if isinstance(value, datetime) else type(value)


def is_json(feature: hf.Feature) -> bool:
    return hf.Json is not None and isinstance(feature, hf.Json)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} cannot be written as JSON")


def _as_datasets_writes(feature: hf.Feature, value: Any) -> Any:
    """Make a value that JSON has no type for, such as a date or a set, into what `datasets` would write for it."""
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else json.loads(feature.encode_example(value))


def to_json(values: Values, otherwise: Callable[[Any], Any] = _listed) -> pa.Array:
    """Encode values as JSON exactly. `datasets` takes the string "42" for a number, and rounds 1e-12 to 0."""
    texts = [None if value is None else json.dumps(value, default=otherwise, separators=(",", ":")) for value in values]
    return pa.ExtensionArray.from_storage(pa.json_(), pa.array(texts, pa.string()))


def encode_column(values: Values, feature: hf.Feature | None, inference: Inference) -> Encoded:
    """Convert a column of Python values to Arrow, under the user's feature or else the inferred one."""
    if feature is None:
        return inference.build(values)
    inference.typed = True
    return Encoded(encode_as(values, feature), feature)


def encode_as(values: Values, feature: hf.Feature) -> pa.Array:
    """Convert values to the feature that the user asked for, as `datasets` would."""
    if media.is_media(feature):
        return pa.array([media.encode(value, feature) for value in values], hf.arrow_type(feature))
    if isinstance(feature, dict):
        if extra := [name for value in values if value is not None for name in value if name not in feature]:
            raise ValueError(f"the key {extra[0]!r} is not in its feature")
        children = {name: [None if value is None else value.get(name) for value in values] for name in feature}
        return arrays.struct({name: encode_as(children[name], feature[name]) for name in feature}, _nulls(values))
    if isinstance(feature, List | LargeList) and media.holds(feature, _encodes_itself):
        items, offsets = flatten([() if value is None else value for value in values])
        return arrays.nest(encode_as(items, feature.feature), offsets, _nulls(values)).cast(hf.arrow_type(feature))
    if is_json(feature) and feature.decode:  # Without decoding, the values are JSON text already.
        return to_json(values, otherwise=partial(_as_datasets_writes, feature))
    if _encodes_itself(feature):
        return pa.array([None if value is None else feature.encode_example(value) for value in values], feature())
    if isinstance(feature, Value) and arrays.is_text(feature()):
        values = [None if _is_nan(value) else value for value in values]
    try:
        natural = Inference(strict=False).build(values).array
    except Mixed:
        if not isinstance(feature, Value | ClassLabel):
            raise
        natural = pa.array([None if value is None else feature.encode_example(value) for value in values])
    return hf.cast_array_to_feature(natural, feature)


def _encodes_itself(feature: hf.Feature) -> bool:
    plain = isinstance(feature, Value | ClassLabel) or hasattr(feature, "shape")
    return not plain and hasattr(feature, "encode_example")


def refuse_other_columns(names: Collection[str], features: Collection[str] | None) -> None:
    if features is not None and (unknown := [name for name in names if name not in features]):
        raise BadValue(f"The result has the columns {unknown}, which features= lacks. Add them there, or remove them.")


def weights_of(values: Values) -> np.ndarray:
    """Estimate the bytes that each Python value of a column will take in Arrow."""
    if isinstance(values, np.ndarray) and is_numeric(values):
        return np.full(len(values), values[:1].nbytes, np.int64)
    if len(values) and type(values[0]) is str:
        with suppress(TypeError):  # Short texts, the usual case, need no weight each.
            if (total := sum(map(len, values))) < arrays.BLOCK_BYTES:
                return np.full(len(values), total // len(values) + arrays.OFFSET_BYTES, np.int64)
    kinds = set(map(type, values))
    if kinds <= {int, float, bool, NoneType}:
        return np.full(len(values), NUMBER_BYTES, np.int64)
    if kinds <= {str, bytes}:
        return np.fromiter(map(len, values), np.int64, len(values))
    if kinds == {list} and values[0] and type(values[0][0]) in (int, float):
        return NUMBER_BYTES * np.fromiter(map(len, values), np.int64, len(values))
    if kinds == {list} and values[0] and type(values[0][0]) is str and (found := _short_texts(values)) is not None:
        return found
    return np.fromiter(map(weight_of, values), np.int64, len(values))


def _short_texts(lists: list[list[Any]]) -> np.ndarray | None:
    """Estimate the bytes of lists of words from their average length. None if they are too large for that."""
    try:
        total = sum(map(len, chain.from_iterable(lists)))
    except TypeError:
        return None
    counts = np.fromiter(map(len, lists), np.int64, len(lists))
    return counts * (total // int(counts.sum()) + arrays.OFFSET_BYTES) if total < arrays.BLOCK_BYTES else None


def weight_of(value: Any) -> int:
    """Estimate the bytes that one Python value will take in Arrow."""
    if isinstance(value, str | bytes | bytearray):
        return len(value)
    if isinstance(value, list | tuple):
        return NUMBER_BYTES * len(value) if value and isinstance(value[0], int | float) else sum(map(weight_of, value))
    if value is None or isinstance(value, int | float):
        return NUMBER_BYTES
    if isinstance(value, Mapping):
        return sum(map(weight_of, value.values()))
    if media.is_image(value):
        return int(value.width * value.height * len(value.getbands()))
    if hasattr(value, "nbytes"):
        return int(value.nbytes)
    return media.decoder_bytes(value) if media.is_decoder(value) else NUMBER_BYTES

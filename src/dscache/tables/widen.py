"""Finds one feature for values of several, and converts them to it without changing a value."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Audio, ClassLabel, Image, LargeList, List, Value

from dscache.tables import arrays, hf, media
from dscache.tables.encode import ERRORS, Inference, to_json
from dscache.tables.encode import is_json as is_json

NULL = Value("null")


class Misfit(ValueError):
    """Raised when values cannot be converted to a feature without changing."""


def widen(one: hf.Feature, other: hf.Feature, *, use_json: bool, join_keys: bool = True) -> hf.Feature:
    """The feature that holds the values of both. Without `join_keys`, dicts with different keys count as a mix."""
    if NULL in (one, other):
        return one if other == NULL else other
    if isinstance(one, dict) and isinstance(other, dict):
        if join_keys or not use_json or (one and one.keys() == other.keys()):
            pairs = {name: (one.get(name, NULL), other.get(name, NULL)) for name in {**one, **other}}
            return {name: widen(*pair, use_json=use_json, join_keys=join_keys) for name, pair in pairs.items()}
    elif isinstance(one, List | LargeList) and isinstance(other, List | LargeList):
        inner = widen(one.feature, other.feature, use_json=use_json, join_keys=join_keys)
        return one if one == other and inner == one.feature else List(inner)
    elif one == other:
        return one
    elif (common := media.joined(one, other) or _common_value(_as_value(one), _as_value(other))) is not None:
        return common
    elif hasattr(one, "shape") or hasattr(other, "shape"):
        return widen(_as_value(one), _as_value(other), use_json=use_json)
    if use_json and not media.holds(one) and not media.holds(other):
        return hf.Json()
    raise Misfit(f"it holds both {one} and {other}")


def _as_value(feature: hf.Feature) -> hf.Feature:
    if hasattr(feature, "shape"):
        return hf.feature_of(feature().storage_type)
    return Value("int64") if isinstance(feature, ClassLabel) else feature


def _common_value(one: hf.Feature, other: hf.Feature) -> hf.Feature | None:
    if not (isinstance(one, Value) and isinstance(other, Value)) or _family(one()) != _family(other()):
        return None
    if "bool" in (one.dtype, other.dtype):
        return None
    if pa.types.is_floating(one()) != pa.types.is_floating(other()):
        return Value("float64")
    try:
        schemas = [pa.schema({"": one()}), pa.schema({"": other()})]
        return hf.feature_of(pa.unify_schemas(schemas, promote_options="permissive")[0].type)
    except ERRORS:
        return None


def _family(kind: pa.DataType) -> str:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return "number"
    if pa.types.is_timestamp(kind):
        return "timestamp" if kind.tz is None else "instant"
    name = re.split(r"[\d\[(]", str(kind))[0]  # Without a width or a unit, as in `decimal128(5, 2)` and `time32[s]`.
    return name.removeprefix("large_").removesuffix("_view")


def reshaped(lists: hf.Feature, original: hf.Feature) -> list[hf.Feature]:
    """The `Array2D` or the like with the shape of `original` and the items of `lists`, in a list of one or none."""
    while isinstance(lists, List):
        lists = lists.feature
    fits = hasattr(original, "shape") and isinstance(lists, Value) and _family(lists()) == "number"
    return [type(original)(original.shape, lists.dtype)] if fits else []


def narrow(array: pa.Array, feature: hf.Feature) -> hf.Feature:
    """The feature that these rows alone would have been given: null wherever they have no value."""
    if array.null_count == len(array):
        return NULL
    if isinstance(feature, dict):
        return {field.name: narrow(child, feature[field.name]) for field, child in zip(array.type, array.flatten())}
    return List(narrow(array.flatten(), feature.feature)) if isinstance(feature, List) else feature


def convert(array: pa.Array, source: hf.Feature, target: hf.Feature) -> pa.Array:
    """Convert an array to another feature without changing a value, or raise `Misfit`."""
    try:
        return _convert(array, source, target)
    except ERRORS as error:
        raise Misfit(str(error)) from error


def _convert(array: pa.Array, source: hf.Feature, target: hf.Feature) -> pa.Array:
    kind = hf.arrow_type(target)
    if array.type == kind and (source == target or media.is_media(target)):
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if is_json(target):
        return to_json([parse_json(value, source) for value in array.to_pylist()])
    if media.is_media(target):
        return _to_media(array, target)
    if is_json(source):
        parsed = Inference(strict=False).build([parse_json(value, source) for value in array.to_pylist()])
        return _convert(parsed.array, parsed.feature, target)
    array, source, nulls = arrays.plain(array), _as_value(source), arrays.null_mask(array)
    if isinstance(target, dict) and isinstance(source, dict):
        fields = {field.name: child for field, child in zip(array.type, array.flatten())}
        if any(name not in target and child.null_count < len(child) for name, child in fields.items()):
            raise Misfit(f"{source} has keys that {target} lacks")
        absent = pa.nulls(len(array))
        children = {name: _convert(fields.get(name, absent), source.get(name), target[name]) for name in target}
        return arrays.struct(children, nulls)
    if isinstance(source, List | LargeList) and isinstance(listed := _as_value(target), List | LargeList):
        items, offsets = arrays.unnest(array)
        lists = arrays.nest(_convert(items, source.feature, listed.feature), offsets, nulls)
        _check_shape(lists, getattr(target, "shape", ()))
        return lists if lists.type == kind else hf.cast_array_to_feature(lists, target)
    if isinstance(source, Value) and isinstance(target, Value | ClassLabel):
        return _to_value(array, target)
    if isinstance(source, dict) and hasattr(target, "languages"):
        return hf.cast_array_to_feature(array, hf.feature_of(kind))
    raise Misfit(f"{source} does not fit {target}")


def parse_json(value: object, feature: hf.Feature) -> object:
    """Parse the JSON inside a value exactly, which the decoder of `datasets` does not do for floats."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {name: parse_json(item, feature[name]) for name, item in value.items()}
    if isinstance(value, list) and hasattr(feature, "feature"):
        return [parse_json(item, feature.feature) for item in value]
    return json.loads(value) if isinstance(value, str) and is_json(feature) else value


def _check_shape(lists: pa.Array, shape: tuple[int | None, ...]) -> None:
    for length in shape:
        items, offsets = arrays.unnest(lists)
        if length is not None and (np.diff(offsets)[~arrays.null_mask(lists)] != length).any():
            raise Misfit(f"an array does not have the shape {shape}")
        lists = items


def _to_value(array: pa.Array, target: Value | ClassLabel) -> pa.Array:
    if isinstance(target, ClassLabel):
        return target.cast_storage(array if arrays.is_text(array.type) else _to_value(array, Value("int64")))
    if _family(array.type) != _family(target()):
        raise Misfit(f"{array.type} does not fit {target}")
    result = array.cast(target())
    if _family(array.type) == "number":
        before, after = (side.drop_null().to_numpy(zero_copy_only=False) for side in (array, result.cast(array.type)))
        if not np.array_equal(before, after, equal_nan=before.dtype.kind == "f"):
            raise Misfit(f"a number would change as {target}")
    return result


def _to_media(array: pa.Array, target: hf.Feature) -> pa.Array:
    kind = array.type
    if pa.types.is_struct(kind):
        names = {field.name for field in kind}
        fits = names <= {"bytes", "path", *(("array", "sampling_rate") if isinstance(target, Audio) else ())}
    else:
        fits = arrays.is_text(kind) or arrays.is_bytes(kind) or (arrays.is_list(kind) and isinstance(target, Image))
    if not fits:
        raise Misfit(f"{kind} does not fit {target}")
    values: list[Any]
    if arrays.is_list(kind):
        values = [_pixels(row) for row in array]
    elif pa.types.is_struct(kind) and "array" in names:
        values = [_sound(row) for row in array]
    else:
        values = array.to_pylist()
    return pa.array([media.encode(value, target) for value in values], hf.arrow_type(target))


def _numbers(row: pa.Scalar) -> np.ndarray:
    """Turn nested lists into a numpy array of their own type, on which the meaning of samples and pixels depends."""
    items, shape = row.values, [len(row)]
    while arrays.is_list(items.type):
        shape.append(len(items[0]) if len(items) else 0)
        items = items.flatten()
    return np.asarray(items.to_numpy(zero_copy_only=False)).reshape(shape)


def _sound(row: pa.Scalar) -> dict[str, Any] | None:
    if not row.is_valid:
        return None
    return {
        name: _numbers(value) if value.is_valid and arrays.is_list(value.type) else value.as_py()
        for name, value in row.items()
    }


def _pixels(row: pa.Scalar) -> np.ndarray | None:
    if not row.is_valid:
        return None
    pixels = media.channels_last(_numbers(row))
    if pixels.ndim == 2:
        return pixels
    if pixels.ndim != 3 or pixels.dtype.kind == "f" or pixels.min(initial=0) < 0 or pixels.max(initial=0) > 255:
        raise Misfit("the numbers are not pixels")
    return pixels.astype(np.uint8)


def cast(array: pa.Array, source: hf.Feature, target: hf.Feature) -> pa.Array:
    """Cast for `features=` as `datasets` does, except that numbers in JSON and audio samples keep their values."""
    if not arrays.is_text(array.type) and media.holds(target, lambda leaf: is_json(leaf) or isinstance(leaf, Audio)):
        with suppress(Misfit):
            return convert(array, source, target)
    return hf.cast_array_to_feature(array, target)

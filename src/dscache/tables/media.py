"""Features that may be backed by files: finding their paths, encoding values for them, and embedding the files."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Audio, Image, LargeList, List, Value, Video

from dscache.tables import arrays, audio, decoders, hf, images
from dscache.tables.images import is_image as is_image

STORAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})


def is_media(feature: hf.Feature) -> bool:
    return hasattr(feature, "embed_storage") or isinstance(feature, Video)  # It has none in datasets 4.0.


def is_stored_form(feature: hf.Feature) -> bool:
    """Whether it is what `{"bytes", "path"}` values are inferred as."""
    if not isinstance(feature, dict) or feature.keys() != {"bytes", "path"}:
        return False
    return feature["bytes"] in (Value("binary"), Value("null")) and feature["path"] in (Value("string"), Value("null"))


def joined(one: hf.Feature, other: hf.Feature) -> hf.Feature | None:
    """The feature for the media of both, if there is one. Audio that names no rate or channels takes the other's."""
    if is_media(one) and (one == other or is_stored_form(other)):
        return one
    if is_media(other) and is_stored_form(one):
        return other
    if isinstance(one, Audio) and isinstance(other, Audio):
        names = [name for name in ("sampling_rate", "num_channels") if hasattr(one, name)]
        first, second = (
            replace(own, **{name: getattr(own, name) or getattr(others, name) for name in names})
            for own, others in ((one, other), (other, one))
        )
        return first if first == second else None
    return None


def holds(feature: hf.Feature, test: Callable[[hf.Feature], bool] = is_media) -> bool:
    if isinstance(feature, dict):
        return any(holds(child, test) for child in feature.values())
    return holds(feature.feature, test) if isinstance(feature, List | LargeList) else test(feature)


def encode(value: Any, feature: hf.Feature) -> dict[str, Any] | None:
    """The stored form of one value. Files stay as they are, and audio needs no torch."""
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": value if isinstance(value, str) else os.path.abspath(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value, "path": None}
    if is_image(value):
        return images.encode_image(value)
    if decoders.is_decoder(value):
        return dict(decoders.encode_decoder(value))
    if isinstance(feature, Audio) and audio.has_samples(value):
        return {"bytes": audio.wav(value), "path": None}
    if isinstance(value, Mapping) and (value.get("bytes") is not None or value.get("path") is not None):
        return {"bytes": value.get("bytes"), "path": None if value.get("path") is None else os.fspath(value["path"])}
    if hasattr(value, "detach"):
        value = images.channels_last(hf.to_python(value)) if isinstance(feature, Image) else hf.to_python(value)
    return dict(feature.encode_example(value))


def find(array: pa.Array, feature: hf.Feature, rows: np.ndarray) -> Iterator[tuple[hf.Feature, pa.Array, np.ndarray]]:
    """Each array of media inside a column, with the row that each of its values belongs to."""
    if is_media(feature):
        yield feature, array, rows
    elif isinstance(feature, dict) and holds(feature):
        for field, child in zip(array.type, array.flatten()):
            yield from find(child, feature[field.name], rows)
    elif holds(feature):
        items, offsets = arrays.unnest(array)
        yield from find(items, feature.feature, np.repeat(rows, np.diff(offsets)))


def _backed(storage: pa.Array) -> np.ndarray:
    """The places of the values that are only a path."""
    if storage.type != STORAGE or not storage.field("bytes").null_count:
        return np.zeros(0, np.int64)
    content, path = storage.flatten()
    return np.flatnonzero(arrays.null_mask(content) & ~arrays.null_mask(path))


def backing(storage: pa.Array) -> tuple[np.ndarray, list[str]]:
    """The places of the values that are only a path, and those paths."""
    places = _backed(storage)
    if not len(places):
        return places, []
    return places, storage.field("path").take(places).to_numpy(zero_copy_only=False).tolist()


def count_paths(array: pa.Array, feature: hf.Feature) -> np.ndarray:
    found = (rows[_backed(storage)] for _, storage, rows in find(array, feature, np.arange(len(array))))
    return sum((np.bincount(rows, minlength=len(array)) for rows in found), np.zeros(len(array), np.int64))


def paths(array: pa.Array, feature: hf.Feature) -> Iterator[tuple[int, str]]:
    """The row and path of every file that a column names and does not hold."""
    for _, storage, rows in find(array, feature, np.arange(len(array))):
        places, names = backing(storage)
        yield from zip(rows[places].tolist(), names)


def embed(array: pa.Array, feature: hf.Feature, contents: Mapping[str, pa.Buffer]) -> pa.Array:
    """The column with the content of each file in place of its path, of which only the last part stays."""
    if not holds(feature):
        return array
    nulls = arrays.null_mask(array)
    if isinstance(feature, dict):
        fields = zip(array.type, array.flatten())
        return arrays.struct(
            {field.name: embed(child, feature[field.name], contents) for field, child in fields}, nulls
        )
    if not is_media(feature):
        items, offsets = arrays.unnest(array)
        return arrays.nest(embed(items, feature.feature, contents), offsets, nulls).cast(array.type)
    places, names = backing(array)
    if not names:
        return array
    content = [value.as_buffer() if value.is_valid else None for value in array.field("bytes")]
    path = array.field("path").to_pylist()
    for place, name in zip(places.tolist(), names):
        content[place], path[place] = contents[name], os.path.basename(name)
    return arrays.struct({"bytes": _binary(content), "path": pa.array(path, pa.string())}, nulls)


def _binary(values: list[pa.Buffer | None]) -> pa.Array:
    """One allocation, and none for a single value, where Arrow's builder would grow by doubling."""
    offsets = arrays.running([0 if value is None else value.size for value in values]).astype(np.int32)
    filled = [value for value in values if value is not None]
    data = filled[0] if len(filled) == 1 else pa.allocate_buffer(int(offsets[-1]))
    if len(filled) > 1:
        writer = pa.FixedSizeBufferWriter(data)
        for value in filled:
            writer.write(value)
    valid = pa.array([value is not None for value in values]).buffers()[1]
    return pa.Array.from_buffers(pa.binary(), len(values), [valid, pa.py_buffer(offsets), data])


def is_local(path: str) -> bool:
    return "://" not in path or not hf.is_remote_url(path.removeprefix("file://"))


def local_files(paths: list[str]) -> list[str]:
    """What `os.stat` takes. Plain paths, the usual case, cost no pass in Python."""
    if "://" not in "".join(paths):
        return paths
    return [path.removeprefix("file://") for path in paths if is_local(path)]


def resolved(path: str) -> str:
    return os.path.abspath(path.removeprefix("file://"))

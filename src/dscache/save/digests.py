"""Digests of rows by what a shard would hold: a file and the same bytes embedded are equal, wherever the file lies."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import xxhash

from dscache.fs.files import digest_json
from dscache.save.feeds import Columns
from dscache.save.records import Features
from dscache.tables import arrays, digests, hf, media

FileDigests = Mapping[str, str | None]


def by_content(columns: Columns, features: Features, files: FileDigests) -> Columns:
    """The columns with a digest and a name in place of each media value."""
    return {name: _replace_media(array, features[name], files) for name, array in columns.items()}


def span_digest(contents: Columns) -> str:
    return digest_json({name: digests.digest_chunks([contents[name]]) for name in sorted(contents)})


def anchors(contents: Columns, rows: int) -> np.ndarray:
    """A number for each row. They only suggest where to compare, so 64 bits are enough."""
    state = digests.seeded("0" * 32, rows)
    for name in sorted(contents):
        digests.absorb_array(state, contents[name])
    return np.asarray(state[0])


def _replace_media(array: pa.Array, feature: hf.Feature, files: FileDigests) -> pa.Array:
    if not media.holds(feature):
        return array
    if media.is_media(feature):
        return _digests_and_names(array, files) if array.type == media.STORAGE else array
    nulls = arrays.null_mask(array)
    if isinstance(feature, dict):
        children = zip((field.name for field in array.type), array.flatten())
        return arrays.struct({name: _replace_media(child, feature[name], files) for name, child in children}, nulls)
    items, offsets = arrays.unnest(array)
    return arrays.nest(_replace_media(items, feature.feature, files), offsets, nulls)


def _digests_and_names(storage: pa.Array, files: FileDigests) -> pa.Array:
    embedded, paths = storage.flatten()
    found, names = _digests_of(embedded), paths.to_pylist()
    for place in media.backing(storage)[0].tolist():
        found[place], names[place] = files.get(names[place]), os.path.basename(names[place])
    fields = {"digest": pa.array(found, pa.string()), "name": pa.array(names, pa.string())}
    return arrays.struct(fields, arrays.null_mask(storage))


def _digests_of(values: pa.Array) -> list[str | None]:
    if values.null_count == len(values):
        return [None] * len(values)
    data, offsets = memoryview(values.buffers()[2] or b""), arrays.offsets_of(values).tolist()
    spans = zip(arrays.null_mask(values).tolist(), offsets, offsets[1:])
    return [None if is_null else xxhash.xxh3_128_hexdigest(data[start:stop]) for is_null, start, stop in spans]

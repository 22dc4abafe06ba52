"""Gives one form to values that a function cannot tell apart, such as a file and the same bytes embedded."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Audio, Image, LargeList, List, Value, Video

from dscache.tables import arrays, hf, media

DigestFiles = Callable[[list[str]], list[str | None]]
_PLAIN_DTYPES = {"large_string": "string", "string_view": "string", "large_binary": "binary", "binary_view": "binary"}


def plain_feature(feature: hf.Feature) -> hf.Feature:
    """The feature with plain types in place of large and view types, which only lay values out differently."""
    if isinstance(feature, dict):
        return {name: plain_feature(child) for name, child in feature.items()}
    if isinstance(feature, List | LargeList):
        return List(plain_feature(feature.feature), length=getattr(feature, "length", -1), id=feature.id)
    if isinstance(feature, Value) and feature.dtype in _PLAIN_DTYPES:
        return Value(_PLAIN_DTYPES[feature.dtype], id=feature.id)
    return feature


def is_decoded_media(feature: hf.Feature) -> bool:
    """Whether a feature holds media, and all of them reach a function as pixels, samples or frames."""
    return media.holds(feature) and not media.holds(feature, _shows_its_path)


def _shows_its_path(leaf: hf.Feature) -> bool:
    return media.is_media(leaf) and not (isinstance(leaf, Image | Audio | Video) and leaf.decode)


def by_content(array: pa.Array, feature: hf.Feature, digest_files: DigestFiles) -> pa.Array:
    """The column with the digest of each medium's bytes in place of its bytes and its path."""
    if not media.holds(feature):
        return array
    if media.is_media(feature):
        return _content_digests(array, digest_files)
    nulls = arrays.null_mask(array)
    if isinstance(feature, dict):
        children = zip(array.type, array.flatten())
        return arrays.struct(
            {field.name: by_content(child, feature[field.name], digest_files) for field, child in children}, nulls
        )
    items, offsets = arrays.unnest(array)
    return arrays.nest(by_content(items, feature.feature, digest_files), offsets, nulls)


def _content_digests(storage: pa.Array, digest_files: DigestFiles) -> pa.Array:
    """The digest of each medium's bytes. A remote file counts by its URL, and one that cannot be read by its path."""
    found: list[str | None] = [None] * len(storage)
    embedded = storage.flatten()[storage.type.get_field_index("bytes")]
    for place in np.flatnonzero(~arrays.null_mask(embedded)).tolist():
        found[place] = xxhash.xxh3_128_hexdigest(embedded[place].as_buffer())
    places, paths = media.backing(storage)
    local = {path: media.resolved(path) for path in paths if media.is_local(path)}
    digests = dict(zip(local, digest_files(list(local.values()))))
    for place, path in zip(places.tolist(), paths):
        found[place] = digests.get(path) or f"at {path}"
    return pa.array(found, pa.string())

"""Handles images, audio and video in columns: finds the files that they name, converts them to their stored form, and
embeds the files.

The stored form is a dict of `bytes` and `path`. It must decode to just what the function returned.
"""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets import Audio, Image, LargeList, List, Value, Video

from dscache.fs import urls
from dscache.muting import unobserved
from dscache.tables import arrays, audio, hf

STORAGE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_ORIENTATION = 0x0112  # The EXIF tag that says how a camera was held.
_UPRIGHT = 1
_FEW_PIXELS = 1 << 14  # Copying so few is quicker than borrowing their memory.
_DIGEST = "_dscache_digest"
_SENT_FILE = "_dscache_file"  # On an image whose file lies on another machine: its content.


def is_media(feature: hf.Feature) -> bool:
    return hasattr(feature, "embed_storage") or isinstance(feature, Video)  # It has none in datasets 4.0.


def is_stored_form(feature: hf.Feature) -> bool:
    """Whether a feature is the plain struct that is inferred for dicts of `bytes` and `path`."""
    if not isinstance(feature, dict) or feature.keys() != {"bytes", "path"}:
        return False
    return feature["bytes"] in (Value("binary"), Value("null")) and feature["path"] in (Value("string"), Value("null"))


def joined(one: hf.Feature, other: hf.Feature) -> hf.Feature | None:
    """The feature for the media of two features, or None. Audio with no rate or channels takes the other's."""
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
    """Whether any leaf of a nested feature passes a test. By default, whether it holds media."""
    return any(map(test, leaves(feature)))


def leaves(feature: hf.Feature) -> Iterator[hf.Feature]:
    """Yield the features of single values inside a nested feature."""
    if isinstance(feature, dict):
        for child in feature.values():
            yield from leaves(child)
    elif isinstance(feature, List | LargeList):
        yield from leaves(feature.feature)
    else:
        yield feature


def encode(value: Any, feature: hf.Feature) -> dict[str, Any] | None:
    """Convert one value to its stored form. A file stays as it is, and audio needs no torch."""
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        return {"bytes": None, "path": value if isinstance(value, str) else os.path.abspath(value)}
    if isinstance(value, bytes | bytearray | memoryview):
        return {"bytes": value, "path": None}
    if is_image(value):
        return encode_image(value)
    if is_decoder(value):
        return dict(encode_decoder(value))
    if isinstance(feature, Audio) and audio.has_samples(value):
        return {"bytes": audio.wav(value), "path": None}
    if isinstance(value, Mapping) and (value.get("bytes") is not None or value.get("path") is not None):
        return {"bytes": value.get("bytes"), "path": None if value.get("path") is None else os.fspath(value["path"])}
    if hasattr(value, "detach"):
        value = channels_last(hf.to_python(value)) if isinstance(feature, Image) else hf.to_python(value)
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
    """The places of the media that are stored only as a path."""
    if storage.type != STORAGE or not storage.field("bytes").null_count:
        return np.zeros(0, np.int64)
    content, path = storage.flatten()
    return np.flatnonzero(arrays.null_mask(content) & ~arrays.null_mask(path))


def backing(storage: pa.Array) -> tuple[np.ndarray, list[str]]:
    """The places and paths of the media that are stored only as a path."""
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
    """Join buffers into a binary array with at most one allocation. Arrow's builder would grow by doubling."""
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
    return "://" not in path or not hf.is_remote_url(urls.local_path(path))


def local_files(paths: list[str]) -> list[str]:
    """The local paths among some, in a form that `os.stat` takes."""
    if "://" not in "".join(paths):
        return paths
    return [urls.local_path(path) for path in paths if is_local(path)]


def resolved(path: str) -> str:
    return os.path.abspath(urls.local_path(path))


class EncodedImage(dict[str, Any]):
    """The stored form of a PIL image, which still tells that its column is an `Image`."""


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, (module.Image, EncodedImage))


def digest_pixels(image: Any) -> bytes:
    """Digest an image's pixels where they lie in memory. Copying them out with `tobytes` is several times slower."""
    if digest := vars(image).pop(_DIGEST, None):
        return bytes(digest)
    hasher = xxhash.xxh3_128()
    for part in _pixel_memory(image):
        hasher.update(part)
    return hasher.digest()


def digest_ahead(image: Any) -> None:
    """Work out the answer to the next `digest_pixels`, which must come before anyone else has the image."""
    vars(image)[_DIGEST] = digest_pixels(image)


def _pixel_memory(image: Any) -> Iterator[Any]:
    """Yield an image's pixels as buffers. Pillow lends its memory only if that is its own, and in one block."""
    if image.width * image.height <= _FEW_PIXELS or not hasattr(image, "__arrow_c_array__"):
        yield image.tobytes()
        return
    if not image.readonly:
        with suppress(ValueError):
            with unobserved():  # Arrow looks at an environment variable.
                memory = pa.array(image).buffers()[-1]
            yield memory
            return
    lines = max(image.height // 8, 1)
    for top in range(0, image.height, lines):
        strip = image.crop((0, top, image.width, min(top + lines, image.height)))
        yield from _pixel_memory(strip) if image.height > 1 else [strip.tobytes()]


def channels_last(pixels: np.ndarray) -> np.ndarray:
    """Move an image's channels to the last axis if they are in the first, where torch puts them."""
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] > 4:
        return np.asarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))
    return pixels


def encode_image(image: Any) -> dict[str, Any]:
    """Convert a PIL image to its stored form: its path or original bytes if it is unchanged since it was opened."""
    if isinstance(image, EncodedImage):
        return dict(image)
    opened_from = vars(image).get("filename")  # Asking for the attribute would make the result depend on the name.
    if opened_from is None or (opened_from and not _still_shows(image, vars(image).get(_SENT_FILE, opened_from))):
        return _pixels(image)
    if image.filename:
        return {"bytes": None, "path": os.fspath(image.filename)}
    stream = getattr(image, "fp", None)  # PIL lets go of it once the pixels are loaded.
    if isinstance(stream, io.BytesIO) and not stream.closed and _still_shows(image, io.BytesIO(stream.getvalue())):
        return {"bytes": stream.getvalue(), "path": None}
    return _pixels(image)


def as_if_opened_from(image: Any, path: str, content: bytes) -> None:
    """Make an image that was decoded from a sent file look as if it had been opened from that file's path."""
    if "filename" in vars(image):  # One that was turned or converted has none.
        vars(image).update({"filename": path, _SENT_FILE: io.BytesIO(content)})


def _pixels(image: Any) -> dict[str, Any]:
    return {"bytes": Image().encode_example(_detached(image))["bytes"], "path": None}


def _still_shows(image: Any, source: Any) -> bool:
    try:
        with sys.modules["PIL.Image"].open(source) as saved:
            if (saved.size, saved.mode, saved.tell()) != (image.size, image.mode, image.tell()):
                return False
            is_unloaded = bool(getattr(image, "tile", None))
            return is_unloaded or saved.tobytes() == image.tobytes()
    except OSError:
        return False


def _detached(image: Any) -> Any:
    """Copy an image upright and without its file, of which `datasets` would store the name or unrotated pixels."""
    if "filename" not in vars(image):
        return image
    import PIL.ImageOps

    is_turned = image.getexif().get(_ORIENTATION, _UPRIGHT) != _UPRIGHT
    copy: Any = PIL.ImageOps.exif_transpose(image) if is_turned else image.copy()
    copy.format = image.format
    return copy


class EncodedDecoder(dict[str, Any]):
    """The stored form of a decoder, which still tells the feature of its column."""

    feature: hf.Feature


def is_decoder(value: object) -> bool:
    return is_decoder_type(type(value))


def is_decoder_type(kind: type) -> bool:
    return kind is EncodedDecoder or issubclass(
        kind, (_torchcodec_class("AudioDecoder"), _torchcodec_class("VideoDecoder"))
    )


def _torchcodec_class(name: str) -> Any:
    """A decoder class of torchcodec, or until that is imported an empty tuple, which nothing is an instance of."""
    return getattr(sys.modules.get("torchcodec.decoders"), name, ())


def decoder_bytes(decoder: Any) -> int:
    """Estimate the bytes of a decoder's stored form."""
    if source := vars(decoder).get(hf.DECODER_SOURCE):  # Asking for the attribute would count as a look at the name.
        return len(source["bytes"] or source["path"])
    about = decoder.metadata
    samples = (about.duration_seconds or 0) * (getattr(about, "sample_rate", 0) or 0)
    return int(2 * samples * (getattr(about, "num_channels", 1) or 1))


def can_be_stored(decoder: Any) -> bool:
    return not isinstance(decoder, _torchcodec_class("VideoDecoder")) or hf.DECODER_SOURCE in vars(decoder)


def encode_decoder(decoder: Any) -> EncodedDecoder:
    """Convert a decoder to its stored form: its file if `datasets` made it, or else its audio samples."""
    if isinstance(decoder, EncodedDecoder):
        return decoder
    if not can_be_stored(decoder):
        raise ValueError("a VideoDecoder does not tell its file, so return the path, with Video() in features=")
    source, is_audio = getattr(decoder, hf.DECODER_SOURCE, None), isinstance(decoder, _torchcodec_class("AudioDecoder"))
    encoded = EncodedDecoder(source or Audio().encode_example(decoder))
    encoded.feature = Video() if not is_audio else _audio_feature(decoder) if source else Audio()
    return encoded


def _audio_feature(decoder: Any) -> Audio:
    """The `Audio` feature with the rate and the channels that a decoder converts its file to."""
    played, native = decoder.get_samples_played_in_range(0, 0), decoder.metadata
    converted = {"sampling_rate": played.sample_rate} if played.sample_rate != native.sample_rate else {}
    if len(played.data) not in (0, native.num_channels):
        converted["num_channels"] = len(played.data)
    return Audio(**converted)

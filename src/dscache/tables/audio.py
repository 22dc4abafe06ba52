"""Encodes audio samples as the smallest WAV file that gives them back exactly. It needs no torch."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from datasets import Audio, List

from dscache.errors import BadValue, DscacheError
from dscache.tables import hf

_INT16 = np.iinfo(np.int16)
_HEADER_BYTES = 128  # libsndfile writes fewer before the samples.


def soundfile() -> Any:
    try:
        import soundfile
    except ImportError as error:
        raise DscacheError("Encoding or checking audio needs soundfile. Run `pip install soundfile`.") from error
    return soundfile


def has_samples(value: object) -> bool:
    return isinstance(value, Mapping) and value.get("array") is not None


def are_samples(values: object, feature: hf.Feature) -> bool:
    """Whether a column's values are all `{"array", "sampling_rate"}`, in lists where the feature has lists."""
    present = [value for value in values if value is not None] if isinstance(values, list) else []
    if isinstance(feature, List):
        is_lists = all(isinstance(value, list) for value in present)
        return is_lists and are_samples([item for value in present for item in value], feature.feature)
    return isinstance(feature, Audio) and bool(present) and all(map(_is_only_samples, present))


def _is_only_samples(value: Any) -> bool:
    return has_samples(value) and value.keys() - {"path"} == {"array", "sampling_rate"}


def wav(value: Mapping[str, Any]) -> bytes:
    """Encode a dict of "array" and "sampling_rate" as a WAV file."""
    if not value.get("sampling_rate"):
        raise BadValue('Audio given as an "array" needs a "sampling_rate" beside it.')
    samples = value["array"]
    samples = np.asarray(samples if isinstance(samples, np.ndarray | list) else hf.to_python(samples))
    if samples.ndim == 2 and samples.shape[0] < samples.shape[1]:
        samples = samples.T  # `datasets` puts channels first, soundfile last.
    samples, subtype = _from_integers(samples) if samples.dtype.kind in "iu" else _from_floats(samples)
    buffer = io.BytesIO()
    soundfile().write(buffer, samples, int(value["sampling_rate"]), subtype, format="WAV")
    return _without_timestamp(buffer) if subtype == "FLOAT" else buffer.getvalue()


def _from_integers(samples: np.ndarray) -> tuple[np.ndarray, str]:
    """Integer samples as 16 or 32 bits, with their WAV subtype. The range of their type stands for -1 to 1."""
    if samples.dtype.itemsize == 8:  # A list of Python's integers, which have no range of their own.
        peak = max(int(samples.max(initial=0)), -int(samples.min(initial=0)) - 1)
        if np.abs(samples).max(initial=0) <= 1:
            return _from_floats(samples)
        samples = samples.astype(np.int16 if peak <= _INT16.max else np.int32)
    bits = 8 * samples.dtype.itemsize
    if samples.dtype.kind == "u":  # Silence lies in the middle of the range.
        samples = (samples.astype(np.int64) - (1 << bits - 1)).astype(f"int{bits}")
    if bits == 8:
        samples = samples.astype(np.int16) << 8
    return (samples.astype(np.int32), "PCM_32") if bits == 32 else (samples.astype(np.int16, copy=False), "PCM_16")


def _from_floats(samples: np.ndarray) -> tuple[np.ndarray, str]:
    """Float samples in their smallest exact form, 16 or 24 bits if possible, with the WAV subtype."""
    samples = samples.astype(np.float32, copy=False)
    if samples.min(initial=0) >= -1 and samples.max(initial=0) < 1:
        if _is_whole(scaled := samples * 2**15):
            return scaled.astype(np.int16), "PCM_16"
        if _is_whole(scaled := samples * 2**23):
            return scaled.astype(np.int32) << 8, "PCM_24"  # libsndfile keeps the upper three bytes.
    return samples, "FLOAT"


def _is_whole(numbers: np.ndarray) -> bool:
    return np.array_equal(numbers, np.rint(numbers))


def _without_timestamp(buffer: io.BytesIO) -> bytes:
    """The bytes of a float WAV with the date in its PEAK header set to zero, so that equal audio gives equal bytes."""
    with buffer.getbuffer() as view:
        header = bytes(view[:_HEADER_BYTES]).partition(b"data")[0]
        if (peak := header.find(b"PEAK")) > 0:
            timestamp = peak + 12  # After the name, the size and the version.
            view[timestamp : timestamp + 4] = bytes(4)
    return buffer.getvalue()

"""torchcodec's decoders of audio and video in their stored form, with the feature that decodes it the same way."""

from __future__ import annotations

import sys
from typing import Any

from datasets import Audio, Video

from dscache.tables import hf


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
    """Until torchcodec is imported there are no decoders, so then it is an empty tuple, which nothing matches."""
    return getattr(sys.modules.get("torchcodec.decoders"), name, ())


def decoder_bytes(decoder: Any) -> int:
    """About how many bytes it is stored as."""
    if source := vars(decoder).get(hf.DECODER_SOURCE):  # Asking for the attribute would count as a look at the name.
        return len(source["bytes"] or source["path"])
    about = decoder.metadata
    samples = (about.duration_seconds or 0) * (getattr(about, "sample_rate", 0) or 0)
    return int(2 * samples * (getattr(about, "num_channels", 1) or 1))


def can_be_stored(decoder: Any) -> bool:
    return not isinstance(decoder, _torchcodec_class("VideoDecoder")) or hf.DECODER_SOURCE in vars(decoder)


def encode_decoder(decoder: Any) -> EncodedDecoder:
    """One that `datasets` made is stored as its file. Of any other, only audio can be stored: as its samples."""
    if isinstance(decoder, EncodedDecoder):
        return decoder
    if not can_be_stored(decoder):
        raise ValueError("a VideoDecoder does not tell its file, so return the path, with Video() in features=")
    source, is_audio = getattr(decoder, hf.DECODER_SOURCE, None), isinstance(decoder, _torchcodec_class("AudioDecoder"))
    encoded = EncodedDecoder(source or Audio().encode_example(decoder))
    encoded.feature = Video() if not is_audio else _audio_feature(decoder) if source else Audio()
    return encoded


def _audio_feature(decoder: Any) -> Audio:
    """With the rate and the channels that the decoder converts its file to."""
    played, native = decoder.get_samples_played_in_range(0, 0), decoder.metadata
    converted = {"sampling_rate": played.sample_rate} if played.sample_rate != native.sample_rate else {}
    if len(played.data) not in (0, native.num_channels):
        converted["num_channels"] = len(played.data)
    return Audio(**converted)

"""Checks whether a media file decodes, using the decoder that `datasets` will use."""

from __future__ import annotations

import io
import re
from dataclasses import replace
from functools import cache
from importlib import import_module
from typing import Any

from datasets import Audio, Image, Video

from dscache.errors import DscacheError
from dscache.tables import audio, hf

SECONDS_AT_A_TIME = 600  # Of sound, so that memory does not follow a recording's length.
_FRAMES_AT_A_TIME = 1 << 16
_UNKNOWN_LENGTH = 0x7FFF0000  # A program that writes a WAV to a pipe declares this many bytes, or more.
_MOST_CHUNKS = 64  # Before the samples of a WAV. Real files have a handful.
# How the formats begin that FFmpeg reads and libsndfile does not: WebM, MP4, AAC, AC-3, WMA, AMR, APE and WavPack.
_BEYOND_SOUNDFILE = re.compile(
    rb"\x1a\x45\xdf\xa3|.{4}ftyp|\xff[\xf0\xf1\xf8\xf9]|ADIF|\x0b\x77|\x30\x26\xb2\x75|#!AMR|MAC |wvpk", re.DOTALL
)


class _UnnamedFile(io.BytesIO):
    def __repr__(self) -> str:
        return "content"  # Decoders quote this in their errors, where an address would differ on every run.


def check(feature: hf.Feature, content: bytes, path: str | None) -> bool:
    """Decode a file, and raise what its decoder raises. False if no installed decoder can read its format."""
    if isinstance(feature, Image):
        import_module("PIL.Image").open(_UnnamedFile(content)).load()
    elif isinstance(feature, Audio):
        return _check_audio(feature, content, path)
    elif isinstance(feature, Video):
        _check_video(feature, content, path)
    else:
        _decoder(feature, content, path)
    return True


def _decoder(feature: hf.Feature, content: bytes, path: str | None) -> Any:
    return replace(feature, decode=True).decode_example({"bytes": content, "path": path})


@cache
def _has_torchcodec() -> bool:
    try:
        import_module("torchcodec.decoders")
    except (ImportError, OSError, RuntimeError):  # The last two where FFmpeg or CUDA libraries are missing.
        return False
    return True


def _check_video(feature: hf.Feature, content: bytes, path: str | None) -> None:
    if not _has_torchcodec():
        raise DscacheError("Checking video needs torchcodec and FFmpeg. Install them, or leave out check_media.")
    frames = _decoder(feature, content, path)
    for index in (0, len(frames) - 1):
        frames.get_frame_at(index)


def _check_audio(feature: hf.Feature, content: bytes, path: str | None) -> bool:
    _refuse_cut_wav(content)
    if _has_torchcodec():
        _play(_decoder(feature, content, path))
    elif _BEYOND_SOUNDFILE.match(content[_tag_bytes(content) :][:16]):
        return False
    else:
        _read_with_soundfile(content)
    return True


def _play(decoder: Any) -> None:
    seconds, start = decoder.metadata.duration_seconds_from_header or 0, 0
    while start + 2 * SECONDS_AT_A_TIME < seconds:  # The header may overstate, and a range past the end is an error.
        decoder.get_samples_played_in_range(start, start + SECONDS_AT_A_TIME)
        start += SECONDS_AT_A_TIME
    decoder.get_samples_played_in_range(start)


def _read_with_soundfile(content: bytes) -> None:
    with audio.soundfile().SoundFile(_UnnamedFile(content)) as sound:
        frames = 0
        while count := len(sound.read(_FRAMES_AT_A_TIME, "int16")):
            frames += count
    if not frames:
        raise ValueError("it holds no sound")


def _tag_bytes(content: bytes) -> int:
    """The length of an ID3 tag in front. Its header takes ten bytes, of which the last four hold seven bits each."""
    if not content.startswith(b"ID3"):
        return 0
    return 10 + sum(byte << 7 * place for place, byte in enumerate(reversed(content[6:10])))


def _refuse_cut_wav(content: bytes) -> None:
    """Raise if a WAV file is shorter than its header says. A decoder may not notice, depending on where it was cut."""
    if (content[:4], content[8:12]) != (b"RIFF", b"WAVE"):
        return
    place = 12
    for _ in range(_MOST_CHUNKS):
        name, declared = content[place : place + 4], int.from_bytes(content[place + 4 : place + 8], "little")
        place += 8
        if name == b"data":
            if len(content) - place < declared < _UNKNOWN_LENGTH:
                raise ValueError(f"it is cut short, with {len(content) - place:,} of its {declared:,} bytes of sound")
            return
        place += declared + declared % 2  # Chunks are padded to an even size.

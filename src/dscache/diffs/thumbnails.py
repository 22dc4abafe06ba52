"""Describes images and sounds, and makes thumbnails and clips to embed in a notebook. Only local files are opened."""

from __future__ import annotations

import base64
import io
import os
import warnings
from typing import IO, Any

import numpy as np

from dscache.diffs.values import Medium
from dscache.display.report import duration, size
from dscache.tables import audio, media

THUMBNAIL_SIDE = 160
MOST_PIXELS = 25_000_000  # Decoding takes 4 bytes or more for each. A larger image is only described.
CLIP_SECONDS = 5
CLIP_RATE = 16_000  # About. A clip is thinned out to it.


def describe(medium: Medium) -> str:
    """Describe a medium, as in "image cat.png, 640 x 480 RGB, 52 kB"."""
    name = os.path.basename(medium.get("path") or "")[-80:]
    facts = [f"{medium.kind} {name}".strip()]
    try:
        with _open(medium) as file:
            facts += [*_header(medium.kind, file), size(file.seek(0, os.SEEK_END))]
    except OSError:
        facts.append("not at hand")
    return ", ".join(facts)


def _header(kind: str, file: IO[bytes]) -> list[str]:
    try:
        if kind == "image":
            image = _image(file)
            return [f"{image.width} x {image.height} {image.mode}"]
        if kind == "audio":
            info = audio.soundfile().info(file)
            return [f"{duration(info.duration)} at {info.samplerate:,} Hz"]
    except Exception:  # Decoders raise all sorts of errors for a damaged file, and may not be installed.
        return []
    return []


def _image(file: IO[bytes]) -> Any:
    """Read an image's header. Pillow's warning about its size is left out, since no large image is decoded here."""
    from PIL import Image

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return Image.open(file)


def _open(medium: Medium) -> IO[bytes]:
    if medium.get("bytes") is not None:
        return io.BytesIO(medium["bytes"])
    path = medium.get("path") or ""
    if not media.is_local(path) or not os.path.isfile(media.resolved(path)):
        raise FileNotFoundError(path)
    return open(media.resolved(path), "rb")


def data_uri(medium: Medium) -> str | None:
    """A data URI with an image's thumbnail or the start of a sound. None if it cannot be decoded here."""
    if medium.kind not in ("image", "audio"):
        return None
    try:
        with _open(medium) as file:
            mime, content = _thumbnail(file) if medium.kind == "image" else _clip(file)
    except Exception:  # As in `_header`.
        return None
    return f"data:{mime};base64,{base64.b64encode(content).decode()}"


def _thumbnail(file: IO[bytes]) -> tuple[str, bytes]:
    from PIL import Image, ImageOps

    opened = _image(file)
    if not opened.info.get("progressive"):
        opened.draft(None, (THUMBNAIL_SIDE, THUMBNAIL_SIDE))  # A JPEG is then decoded at a fraction of its size.
    if opened.width * opened.height > MOST_PIXELS:
        raise ValueError("too many pixels")
    opened.thumbnail((4 * THUMBNAIL_SIDE, 4 * THUMBNAIL_SIDE), Image.Resampling.NEAREST, reducing_gap=None)
    image, out = ImageOps.exif_transpose(opened) or opened, io.BytesIO()
    if image.mode.startswith(("I", "F")):  # Depth maps and masks, whose numbers have any range.
        numbers = np.nan_to_num(np.asarray(image, np.float32))
        image = Image.fromarray(((numbers - numbers.min()) * 255 / (np.ptp(numbers) or 1)).astype(np.uint8))
    is_opaque = "A" not in image.mode and "transparency" not in image.info
    image = image.convert("RGB" if is_opaque else "RGBA")
    image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
    kind = "jpeg" if is_opaque and max(image.size) == THUMBNAIL_SIDE else "png"
    image.save(out, kind)
    return f"image/{kind}", out.getvalue()


def _clip(file: IO[bytes]) -> tuple[str, bytes]:
    soundfile, out = audio.soundfile(), io.BytesIO()
    with soundfile.SoundFile(file) as sound:
        rate = sound.samplerate
        samples = sound.read(CLIP_SECONDS * rate, dtype="float32", always_2d=True).mean(axis=1)
    together = max(round(rate / CLIP_RATE), 1)
    samples = samples[: len(samples) - len(samples) % together].reshape(-1, together).mean(axis=1)
    soundfile.write(out, samples.clip(-1, 1), rate // together, "PCM_16", format="WAV")
    return "audio/wav", out.getvalue()

"""PIL images in their stored form, such that they decode to what they showed."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

import numpy as np
from datasets import Image

_ORIENTATION = 0x0112  # The EXIF tag that says how a camera was held.
_UPRIGHT = 1
_SENT_FILE = "_dscache_file"  # On an image whose file lies on another machine: its content.


class EncodedImage(dict[str, Any]):
    """The stored form of a PIL image, which still tells that its column is an `Image`."""


def is_image(value: object) -> bool:
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, (module.Image, EncodedImage))


def channels_last(pixels: np.ndarray) -> np.ndarray:
    """torch puts them first."""
    if pixels.ndim == 3 and pixels.shape[0] in (1, 3, 4) and pixels.shape[2] > 4:
        return np.asarray(pixels[0] if len(pixels) == 1 else np.moveaxis(pixels, 0, -1))
    return pixels


def encode_image(image: Any) -> dict[str, Any]:
    """An image that still is what it was opened from is stored as that: a path, or the same bytes."""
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
    """For an image that was decoded from the content of a file on another machine."""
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
    """Of an opened image, `datasets` would store just the file's name, or the pixels without their rotation."""
    if "filename" not in vars(image):
        return image
    import PIL.ImageOps

    is_turned = image.getexif().get(_ORIENTATION, _UPRIGHT) != _UPRIGHT
    copy: Any = PIL.ImageOps.exif_transpose(image) if is_turned else image.copy()
    copy.format = image.format
    return copy

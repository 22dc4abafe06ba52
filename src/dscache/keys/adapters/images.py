"""Images of PIL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from dscache.keys import revisions
from dscache.keys.adapters.registry import BLOCK_BYTES, adapts, made_of
from dscache.keys.breakdown import Breakdown, streamed


@adapts("PIL.Image")
def _image(image: Any) -> Breakdown:
    image.load()
    strips = (image.crop((0, top, image.width, min(top + 256, image.height))) for top in range(0, image.height, 256))
    pixels = streamed(f"image {image.mode} {image.size}", (strip.tobytes() for strip in strips))
    if not getattr(image, "is_animated", False) or (file := _open_file(image)) is None:
        return made_of("image", pixels, image.getpalette(), image.info)
    pages = streamed("pages", _whole(file))
    return made_of("image", pixels, image.getpalette(), image.info, pages)._replace(revision=revisions.WHOLE_VALUE)


def _open_file(image: Any) -> Any:
    """The file from which other pages or frames can still be read."""
    with suppress(ValueError, AttributeError):  # A closed image holds an object that raises.
        return None if image._fp.closed else image._fp
    return None


def _whole(file: Any) -> Iterator[bytes]:
    position = file.tell()
    file.seek(0)
    try:
        yield from iter(lambda: file.read(BLOCK_BYTES), b"")
    finally:
        file.seek(position)

"""Images of PIL."""

from __future__ import annotations

from typing import Any

from dscache.keys.adapters.registry import adapts, made_of
from dscache.keys.breakdown import Breakdown, streamed


@adapts("PIL.Image")
def _image(image: Any) -> Breakdown:
    image.load()
    strips = (image.crop((0, top, image.width, min(top + 256, image.height))) for top in range(0, image.height, 256))
    pixels = streamed(f"image {image.mode} {image.size}", (strip.tobytes() for strip in strips))
    return made_of("image", pixels, image.getpalette(), image.info)

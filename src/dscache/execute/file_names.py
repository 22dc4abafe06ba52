"""Whether a function looked at the name of a file that it was given decoded, as with `image.filename`.

While calls run, the few attributes that hold such a name count who asks for them. The objects keep their classes.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FrameType
from typing import Any

from datasets import Audio, Image, Video

from dscache.muting import is_muted, unobserved
from dscache.tables import hf, media

# For each feature: the module of its decoder, and the classes there with the attribute that holds a file's name.
_HOLDERS = {
    Image: ("PIL.ImageFile", {"ImageFile": "filename"}),
    Audio: ("torchcodec.decoders", {"AudioStreamMetadata": "path", "AudioDecoder": hf.DECODER_SOURCE}),
    Video: ("torchcodec.decoders", {"VideoStreamMetadata": "path", "VideoDecoder": hf.DECODER_SOURCE}),
}
_lock = threading.Lock()
_watched: set[tuple[type, str]] = set()
_executions = 0
_name_accesses = 0


class _CountedAttribute:
    """Stands on a class for an attribute that its instances keep in their `__dict__`, as they did before."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Any:
        global _looks
        if instance is None or self._name not in vars(instance):
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        if not is_muted() and not _is_pillow_loading(sys._getframe(1)):
            _name_accesses += 1
        return vars(instance)[self._name]

    def __set__(self, instance: object, value: Any) -> None:
        vars(instance)[self._name] = value

    def __delete__(self, instance: object) -> None:
        del vars(instance)[self._name]


def _is_pillow_loading(frame: FrameType) -> bool:
    """Pillow needs the name to read pixels, and passes it on only in a pickle."""
    return str(frame.f_globals.get("__name__")).startswith("PIL.") and frame.f_code.co_name != "__getstate__"


def name_accesses() -> int:
    """A count that rises whenever any thread asks for a name. While it stands still, no call has seen one."""
    return _name_accesses


@contextmanager
def counting_name_accesses() -> Iterator[None]:
    """Around all the calls of a step. When the last such block ends, the classes are as they were."""
    global _executions
    with _lock:
        _executions += 1
    try:
        yield
    finally:
        with _lock:
            _executions -= 1
            while _watched and not _executions:
                delattr(*_watched.pop())


def _start_counting(feature: hf.Feature) -> bool:
    """Call it before a column is decoded. False means that looks at its names would go unnoticed."""
    kinds = [kind for kind in _HOLDERS if media.holds(feature, kind.__instancecheck__)]
    try:
        with unobserved():
            holders = [_HOLDERS[kind] for kind in kinds]
            wanted = {
                (getattr(import_module(home), cls), name) for home, names in holders for cls, name in names.items()
            }
    except Exception:  # Decoding will fail too, with the advice of `datasets`.
        return False
    with _lock:
        if not _executions or any(hasattr(cls, name) for cls, name in wanted - _watched):
            return False
        for cls, name in wanted - _watched:
            setattr(cls, name, _CountedAttribute(name))
            _watched.add((cls, name))
    return True

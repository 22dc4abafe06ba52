"""Stored values as the examples of a diff hold them. Nothing is decoded until it is shown."""

from __future__ import annotations

from typing import Any

from datasets import LargeList, List

from dscache.tables import hf, media
from dscache.tables.compare import is_json


class Medium(dict[str, Any]):
    """The `bytes` and `path` of an image, a sound or a video."""

    def __init__(self, kind: str, stored: dict[str, Any]) -> None:
        super().__init__(stored)
        self.kind = kind


class Outputs(list[Any]):
    """One column of the output rows of a call that did not give exactly one."""


class _Unknown:
    def __repr__(self) -> str:
        return "(as in the input)"


AS_IN_THE_INPUT = _Unknown()  # A value that a call passed on, when the input is not at hand.


def to_python(value: Any, feature: hf.Feature) -> Any:
    """Turn a value as Arrow gives it into one for an example: JSON decoded, and each file as a `Medium`."""
    if value is None or not (media.holds(feature) or media.holds(feature, is_json)):
        return value
    if media.is_media(feature):
        return Medium(type(feature).__name__.lower(), value)
    if isinstance(feature, List | LargeList):
        return [to_python(item, feature.feature) for item in value]
    if isinstance(feature, dict):
        return {name: to_python(item, feature[name]) for name, item in value.items()}
    return hf.decode(feature, value)

"""The input of a generator: its arguments, which lists among them split into parts."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dscache.errors import BadValue
from dscache.files import digest_json
from dscache.sources.media_files import MediaFiles

Arguments = dict[str, Any]


@dataclass(frozen=True)
class GeneratorSource:
    """A part's position is its number."""

    kwargs: Arguments
    digests: list[str]  # Of each part.

    @classmethod
    def of(cls, kwargs: Arguments, digest: Callable[[Arguments, int], str]) -> GeneratorSource:
        """`digest` is for the parts that hold more than plain values."""
        parts = (_part(kwargs, number) for number in range(_count_parts(kwargs)))
        return cls(kwargs, [digest_json(repr(p)) if _is_plain(p) else digest(p, n) for n, p in enumerate(parts)])

    @property
    def identity(self) -> str:
        return digest_json(self.digests)

    @property
    def columns(self) -> list[str]:
        return []

    @property
    def media_files(self) -> MediaFiles:
        return MediaFiles([])

    @property
    def fingerprints(self) -> list[str]:
        return []

    @property
    def shared(self) -> Arguments:
        """The arguments that all parts have."""
        return {name: value for name, value in self.kwargs.items() if not isinstance(value, list)}

    def part(self, number: int) -> Arguments:
        return _part(self.kwargs, number)

    def place(self, start: int, stop: int) -> str:
        return f"part {start} to part {stop - 1}" if stop - start > 1 else f"part {start}"


def _count_parts(kwargs: Arguments) -> int:
    lengths = {name: len(value) for name, value in kwargs.items() if isinstance(value, list)}
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name!r} has {length}" for name, length in lengths.items())
        raise BadValue(
            f"The lists in gen_kwargs split the generator into parts, so they need one length, but {found}. "
            "Pass a tuple for one that is not to be split."
        )
    return max([*lengths.values(), 1])


def _part(kwargs: Arguments, number: int) -> Arguments:
    return {name: value[number : number + 1] for name, value in kwargs.items() if isinstance(value, list)}


def _is_plain(value: Any) -> bool:
    """Its `repr` says all about it. Stored calls are found by that, and it is quick for a million parts."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (str, int, float, bool) or isinstance(value, Path)

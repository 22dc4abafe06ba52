"""The input of a generator: its keyword arguments. The lists among them split it into parts, one for each item."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dscache import format1
from dscache.code import origin
from dscache.errors import BadValue
from dscache.fs.files import digest_json
from dscache.step.sources.media_files import MediaFiles
from dscache.tables.view import DatasetView

Arguments = dict[str, Any]


@dataclass(frozen=True)
class GeneratorSource:
    """A generator's arguments, with a digest for each part. A part's position is its number."""

    kwargs: Arguments
    digests: list[str]  # Of each part.

    @classmethod
    def of(cls, kwargs: Arguments, digest: Callable[[Arguments, int], str]) -> GeneratorSource:
        """Split the arguments into parts. `digest` hashes a part that holds more than plain values."""
        parts = (_part(kwargs, number) for number in range(_count_parts(kwargs)))
        portable = partial(_project_paths().sub, origin.PROJECT)
        digests = [digest_json(portable(repr(p))) if _is_plain(p) else digest(p, n) for n, p in enumerate(parts)]
        return cls(kwargs, digests)

    def older_digest(self, number: int) -> str:
        """The digest of a part with its paths in full, under which data of format 1 may hold it."""
        part = self.part(number)
        return format1.digest_with_full_paths(part) if _is_plain(part) else self.digests[number]

    @property
    def identity(self) -> str:
        return digest_json(self.digests)

    @property
    def views(self) -> list[DatasetView]:
        return []

    @property
    def media_files(self) -> MediaFiles:
        return MediaFiles([])

    @property
    def shared(self) -> Arguments:
        """The arguments that all parts have."""
        return {name: value for name, value in self.kwargs.items() if not isinstance(value, list)}

    def part(self, number: int) -> Arguments:
        return _part(self.kwargs, number)

    def place(self, start: int, stop: int) -> str:
        return f"part {start} to part {stop - 1}" if stop - start > 1 else f"part {start}"


def _project_paths() -> re.Pattern[str]:
    """A pattern that finds the project's folder at the start of a string or a path in a `repr`."""
    root = origin.project_root()
    spellings = "|".join(map(re.escape, (repr(root)[1:-1], Path(root).as_posix())))
    return re.compile(rf"""(?<=['"])(?:{spellings})(?=[\\/'"])""")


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
    """Whether a value's `repr` says all about it, so that its part can be keyed quickly by that."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (str, int, float, bool) or isinstance(value, Path)

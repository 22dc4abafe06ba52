"""The arguments of `from_folder`, once they are checked, and the globs among them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fsspec.utils import glob_translate

from dscache.errors import BadValue
from dscache.folder.sheets import FileColumn
from dscache.folder.sidecars import Sidecar


@dataclass(frozen=True)
class FolderOptions:
    root: str
    patterns: tuple[str, ...]
    column: str | None
    labels: bool | None
    splits: bool | None
    metadata: Any
    file_column: FileColumn
    sidecars: tuple[Sidecar, ...]
    skip: bool
    check_media: bool

    @cached_property
    def matches(self) -> Callable[[str], object]:
        """A test of whether a path fits any of the patterns. Without patterns, each one does."""
        return re.compile("|".join(map(_expression, self.patterns))).match if self.patterns else bool

    @property
    def prefixes(self) -> list[str]:
        """How the paths start that the patterns ask for, such as `train/` for `train/**`."""
        return list(filter(None, (re.split(r"[*?[]", _glob(pattern))[0] for pattern in self.patterns)))


def _glob(pattern: str) -> str:
    """A pattern as a glob for whole paths. As in `.gitignore`, one without a `/` matches at any depth."""
    glob = pattern.replace("\\", "/")
    return glob.removeprefix("./") if "/" in glob else f"**/{glob}"


def _expression(pattern: str) -> str:
    glob = re.sub(r"(?<=\.)\w+$", lambda end: "".join(f"[{c.lower()}{c.upper()}]" for c in end[0]), _glob(pattern))
    try:
        return str(glob_translate(glob))
    except ValueError as error:
        raise BadValue(f'The pattern {pattern!r} is not a glob ({error}). Write it like "cats/**/*.jpg".') from None

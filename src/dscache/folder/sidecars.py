"""Finds and reads the files that lie beside each media file, such as its caption or its mask."""

from __future__ import annotations

import ntpath
import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dscache.errors import BadType, BadValue
from dscache.folder import sheets
from dscache.folder.kinds import kind_of
from dscache.folder.subfolders import split_named_by
from dscache.fs.urls import has_scheme

_FIELD = re.compile(r"\{(stem|name|suffix)\}")
_FILES_TRIED = 50  # How many files are compared with those left out, to see whether they have sidecars.


@dataclass(frozen=True)
class Sidecar:
    """One entry of the argument `sidecars`: a column, and the path of its file from the folder of a row's file."""

    column: str
    pattern: str

    @classmethod
    def checked(cls, column: object, pattern: object) -> Sidecar:
        if not (isinstance(column, str) and column and isinstance(pattern, str) and pattern):
            raise BadType(
                f'sidecars maps a name to a path, as in {{"text": "{{stem}}.txt"}}, not {column!r} to {pattern!r}.'
            )
        if set(_FIELD.sub("", pattern)) & set("{}*"):
            raise BadValue(f"The sidecar {pattern!r} may hold only {{stem}}, {{name}} and {{suffix}}. Check it.")
        if pattern[0] in "/\\" or pattern.startswith("~/") or ntpath.splitdrive(pattern)[0] or has_scheme(pattern):
            raise BadValue(
                f"The sidecar {pattern!r} must start at each file's folder, as '../masks/{{stem}}.png' does."
            )
        return cls(column, pattern.replace("\\", "/"))

    def beside(self, name: str, root: str) -> str:
        """The path of a file's sidecar, from the loaded folder. No file's name can add a step to it."""
        folder, _, last = name.rpartition("/")
        stem, suffix = posixpath.splitext(last)
        fields = {"stem": stem if stem.strip(".") else last, "name": last, "suffix": suffix}
        path = posixpath.normpath(posixpath.join(folder, self.pattern.format_map(fields)))
        return path.removeprefix(f"../{os.path.basename(root)}/")

    def find(self, name: str, root: str) -> str:
        """As `beside`, but raises for a file that is neither in the loaded folder nor in the one above it."""
        if (path := self.beside(name, root)).startswith("../../"):
            raise BadValue(
                f"The sidecar {self.pattern!r} of {name} leads out of {os.path.dirname(root)}. "
                "Load a folder that holds both, and choose its rows with pattern=."
            )
        return path


def read_text(path: str, name: str) -> str:
    """A sidecar's text, with any line ends as `\\n`, and without the last."""
    return re.sub(r"\r\n?", "\n", sheets.decode(Path(path).read_bytes(), name)).removesuffix("\n")


def suggestion(loaded: Sequence[str], left_out: Iterable[str]) -> dict[str, str]:
    """A value of `sidecars` that would take files that were left out, if most of the loaded ones have such a file."""
    sample = {_stem(name): name for name in loaded[:: len(loaded) // _FILES_TRIED + 1]}
    patterns: Counter[str] = Counter()
    for other in left_out:
        if name := sample.get(stem := _stem(other)):
            way = posixpath.relpath(f"/{other}", f"/{posixpath.dirname(name)}").removesuffix(posixpath.basename(other))
            if not any(map(split_named_by, way.split("/"))):
                patterns[f"{way}{{stem}}{posixpath.basename(other)[len(stem) :]}"] += 1
    common = [pattern for pattern, count in patterns.items() if 2 * count > len(sample)]
    return {"mask" if kind_of(pattern) == "image" else kind_of(pattern) or "text": pattern for pattern in common}


def _stem(name: str) -> str:
    return posixpath.splitext(name.rpartition("/")[2])[0]

"""Marks a version with its canonical digests, so that an equivalent step finds it under whatever name.

A mark is an empty file that is named after a digest. Without one, a step only computes again.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dscache.fs import permissions
from dscache.fs.files import modified, names_in
from dscache.store.cache import Cache, Version
from dscache.store.format import KEY

_SUFFIX = ".canonical"


def of(version: Version) -> list[Path]:
    return [version.folder / name for name in names_in(version.folder) if name.endswith(_SUFFIX)]


def add(version: Version, digests: Iterable[str]) -> None:
    with suppress(OSError):
        for digest in digests:
            (path := version.folder / f"{digest}{_SUFFIX}").touch()
            if root := permissions.shared_root(version.folder):
                permissions.follow(path, root)


def keys_with(cache: Cache, digest: str) -> list[str]:
    """The keys of the versions that have a mark, the latest mark first."""
    folder = cache.root / "recipes"
    paths = {key: f"{folder}{os.sep}{key}{os.sep}{digest}{_SUFFIX}" for key in names_in(folder)}
    found = [key for key, path in paths.items() if os.access(path, os.F_OK) and KEY.fullmatch(key)]
    return sorted(found, key=lambda key: -modified(paths[key]))

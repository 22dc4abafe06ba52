"""Knows where things lie in a cache folder, and reads and writes the small facts about a version."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import platformdirs

from dscache.errors import BadType, BadValue, StorageError
from dscache.fs import contents, permissions
from dscache.fs.files import (
    listed,
    read_json,
    read_sealed,
    removed_after,
    temporary_in,
    temporary_name,
    write_json,
    write_sealed,
    writing,
)
from dscache.fs.urls import as_url, local_path, shown_url
from dscache.store import format
from dscache.store.format import FORMAT, KEY, RowCheck

__all__ = ["FORMAT", "KEY", "Cache", "Version"]

MARKER = "dscache.json"


@dataclass(frozen=True)
class Cache:
    root: Path

    def __post_init__(self) -> None:
        permissions.add_root(self.root)

    def __reduce__(self) -> tuple[type[Cache], tuple[Path]]:
        return Cache, (self.root,)  # So that a worker knows the folder as a cache too.

    @classmethod
    def open(cls, cache_dir: str | os.PathLike[str] | None = None) -> Cache:
        """Find the folder and check its format. Nothing is written."""
        folder = cache_dir or os.environ.get("DSCACHE_DIR") or platformdirs.user_cache_dir("dscache", appauthor=False)
        if not isinstance(folder, str | os.PathLike):
            raise BadType(f"cache_dir must be a path, not {type(folder).__name__}.")
        cache = cls(Path(os.path.abspath(os.path.expanduser(_local(os.fspath(folder))))))
        found = (read_json(cache.root / MARKER) or {}).get("format")
        if isinstance(found, int) and found > FORMAT:
            raise StorageError(
                f"{cache.root} has format {found}, and this dscache knows formats up to {FORMAT}. "
                "Upgrade dscache, or set DSCACHE_DIR to use another folder."
            )
        return cache

    @property
    def digests(self) -> Path:
        return self.root / "digests"

    def keeping_digests(self, *, read_only: bool = False) -> AbstractContextManager[None]:
        return contents.kept_in(self.digests, read_only=read_only)

    def version(self, key: str) -> Version:
        return Version(self, key)

    def versions(self) -> list[Version]:
        return [self.version(path.name) for path in listed(self.root / "recipes") if KEY.fullmatch(path.name)]

    def create(self) -> None:
        if not read_json(self.root / MARKER):
            write_json(self.root / MARKER, format.dump_marker(), sync=False)


@dataclass(frozen=True)
class Version:
    """The folder that holds all that is stored under one key."""

    cache: Cache
    key: str

    @cached_property
    def folder(self) -> Path:
        return self.cache.root / "recipes" / self.key

    @cached_property
    def chunks(self) -> Path:
        return self.folder / "chunks"

    @cached_property
    def results(self) -> Path:
        return self.folder / "results"

    @cached_property
    def _state(self) -> Path:
        return self.folder / "state.json"

    @cached_property
    def _refresh(self) -> Path:
        return self.folder / "refresh.json"

    def exists(self) -> bool:
        return self.folder.exists()

    def recipe(self) -> dict[str, Any] | None:
        return read_sealed(self.folder / "recipe.json")

    def create(self, recipe: dict[str, Any]) -> None:
        """Create the version's folder with its recipe. Raises if it cannot be written, before any work is done."""
        with writing(self.cache.root):
            self.cache.create()
            with removed_after(temporary_in(self.chunks)) as probe:
                probe.write_bytes(b"0")
            if self.recipe() is None:
                write_sealed(self.folder / "recipe.json", recipe, sync=False)

    def state(self) -> list[str]:
        """The names of what the function was once seen to change. If there are any, no chunk is reused."""
        return format.load_state(read_json(self._state)) if self._state.exists() else []

    def mark_stateful(self, names: list[str]) -> None:
        with writing(self.cache.root):
            write_json(self._state, format.dump_state(names))

    def refreshing_since(self) -> int | None:
        """The start of a refresh that has not finished."""
        return format.load_refresh(read_sealed(self._refresh))

    def is_refreshing_remote_rows(self) -> bool:
        """Whether an unfinished refresh replaces calls that only the remote has."""
        return format.load_refresh_of_remote(read_sealed(self._refresh))

    def mark_refreshing(self, since: int, *, replaces_remote: bool = False) -> None:
        body = format.dump_refresh(since, replaces_remote or self.is_refreshing_remote_rows())
        with writing(self.cache.root):
            write_sealed(self._refresh, body)

    def mark_refreshed(self) -> None:
        with suppress(OSError):
            self._refresh.unlink()

    def row_check(self) -> RowCheck | None:
        return format.load_row_check(read_sealed(self.folder / "rows.json"))

    def mark_rows_checked(self, check: RowCheck) -> None:
        with writing(self.cache.root):
            write_sealed(self.folder / "rows.json", format.dump_row_check(check))

    @contextmanager
    def scratch(self) -> Iterator[Version]:
        """An empty version with the same key, for calls that are only compared and then thrown away."""
        with writing(self.cache.root):
            root = temporary_name(self.folder)
        try:
            yield _Scratch(Cache(root), self.key)
        finally:
            shutil.rmtree(root, ignore_errors=True)


class _Scratch(Version):
    """A version that is all of its cache. That keeps its paths short, of which Windows takes 259 characters."""

    @cached_property
    def folder(self) -> Path:
        return self.cache.root


def _local(folder: str) -> str:
    if folder.startswith("file://"):
        return local_path(unquote(folder))
    if url := as_url(folder):
        raise BadValue(
            f"The cache must be a local folder, since results are memory-mapped, and {shown_url(url)} is a URL. "
            "To keep a copy of the cache there, use dscache.set_remote(URL) or DSCACHE_REMOTE instead."
        )
    return folder

"""What the remote holds of one version, as far as the names of its objects tell."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dscache.store import format
from dscache.store.chunks import run_of
from dscache.store.format import CHUNK_NAME, REFRESH_MARK, RunId
from dscache.store.remote.objects import Remote

RECIPE, STATE, ROW_CHECK, REFRESH = "recipe.json", "state.json", "rows.json", "refresh.json"


def chunk_names(stem: str) -> tuple[str, str, str]:
    """The manifest, the chunk, and the flag that `verify` sets on a damaged one. They are removed in this order."""
    return f"chunks/{stem}.json", f"chunks/{stem}.arrow", f"chunks/{stem}.damaged"


@dataclass(frozen=True)
class RemoteVersion:
    remote: Remote
    key: str
    sizes: dict[str, int]  # Of its objects, by their names inside its folder.
    refreshing_since: int | None = None  # Only if the remote began as a plain copy of a cache folder.

    @classmethod
    def listed(cls, remote: Remote, key: str) -> RemoteVersion:
        """Makes requests."""
        sizes = remote.sizes(f"recipes/{key}")
        refresh = remote.read_sealed(f"recipes/{key}/{REFRESH}", sizes[REFRESH]) if REFRESH in sizes else None
        return cls(remote, key, sizes, format.load_refresh(refresh))

    def at(self, name: str) -> str:
        return f"recipes/{self.key}/{name}"

    @property
    def is_stateful(self) -> bool:
        return STATE in self.sizes

    @cached_property
    def named_stems(self) -> list[str]:
        """Of every chunk of which any object is there."""
        names = (name.removeprefix("chunks/").partition(".")[0] for name in self.sizes if name.startswith("chunks/"))
        return sorted(set(filter(CHUNK_NAME.fullmatch, names)))

    @cached_property
    def stems(self) -> list[str]:
        """Of the chunks that are there with their manifests, and not known to be damaged."""
        return [stem for stem in self.named_stems if self.has_chunk(stem)]

    def has_chunk(self, stem: str, size: int | None = None) -> bool:
        manifest, chunk, flag = chunk_names(stem)
        is_listed = manifest in self.sizes and chunk in self.sizes and flag not in self.sizes
        return is_listed and size in (None, self.sizes[chunk])

    def discard(self, stem: str) -> None:
        """Remove a damaged chunk, so that a sound copy or newly computed calls take its place."""
        if not self.remote.read_only:
            try:
                self.remote.remove(*map(self.at, chunk_names(stem)))
            except PermissionError:
                return  # A reader may have no right to, and loses nothing by that.

    @cached_property
    def runs(self) -> set[RunId]:
        return set(map(run_of, self.stems))

    @cached_property
    def refresh_marks(self) -> dict[str, tuple[int, int | None]]:
        """By name: the start of a refresh, and its rows if the mark says that it has finished."""
        found = filter(None, map(REFRESH_MARK.fullmatch, self.sizes))
        return {mark[0]: (int(mark[1]), int(mark[2]) if mark[2] else None) for mark in found}

    @cached_property
    def last_finished(self) -> int:
        """When the latest finished refresh began, or 0. As in a local cache, it finishes those before it too."""
        marks, since = self.refresh_marks.values(), self.refreshing_since
        unmarked = {run.started for run in self.runs if run.is_refresh} - {started for started, _ in marks}
        finished = [started for started, rows in marks if rows is not None]
        return max([*finished, *(started for started in unmarked if since is None or started < since)], default=0)

"""Lists what the remote holds of one version, as far as the names of its objects tell."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from dscache.store import format
from dscache.store.chunks import run_of
from dscache.store.format import BEGUN, CHUNK_NAME, FINISHED, REFRESH_MARK, RunId
from dscache.store.remote.connection import Remote
from dscache.store.run_order import RunOrder

RECIPE, STATE, ROW_CHECK = "recipe.json", "state.json", "rows.json"


def chunk_names(stem: str) -> tuple[str, str, str]:
    """The names of a chunk's manifest, its file, and the flag that `verify` sets on damage, in the order of removal."""
    return f"chunks/{stem}.json", f"chunks/{stem}.arrow", f"chunks/{stem}.damaged"


@dataclass(frozen=True)
class RemoteVersion:
    remote: Remote
    key: str
    sizes: dict[str, int]  # Of its objects, by their names inside its folder.

    @classmethod
    def listed(cls, remote: Remote, key: str) -> RemoteVersion:
        """Ask the remote what it has under a key."""
        return cls(remote, key, remote.sizes(f"recipes/{key}"))

    def at(self, name: str) -> str:
        return f"recipes/{self.key}/{name}"

    @property
    def is_stateful(self) -> bool:
        return STATE in self.sizes

    @cached_property
    def named_stems(self) -> list[str]:
        """The stem of every chunk of which the remote has any object."""
        names = (name.removeprefix("chunks/").partition(".")[0] for name in self.sizes if name.startswith("chunks/"))
        return sorted(set(filter(CHUNK_NAME.fullmatch, names)))

    @cached_property
    def stems(self) -> list[str]:
        """The stems of the chunks that are there with their manifests, and not flagged as damaged."""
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
    def refresh_marks(self) -> list[str]:
        return list(filter(REFRESH_MARK.fullmatch, self.sizes))

    def marked(self, kind: str) -> set[int]:
        """The start times of the refreshes that have left this kind of mark."""
        return {int(mark[1]) for mark in map(REFRESH_MARK.fullmatch, self.refresh_marks) if mark and mark[2] == kind}

    def refreshed_chunks(self, after: int = 0) -> dict[int, set[str] | None]:
        """The stems that the mark of each finished refresh lists, or None if the mark is damaged."""

        def read(started: int) -> set[str] | None:
            name = format.refresh_mark(started, FINISHED)
            return format.load_finished(self.remote.read_sealed(self.at(name), self.sizes[name]))

        return dict(self.remote.each(read, [started for started in self.marked(FINISHED) if started > after]))

    @cached_property
    def order(self) -> RunOrder:
        """The order of the version's runs. A refresh is unfinished between the marks of its beginning and its end."""
        unmarked = {run.started for run in self.runs if run.is_refresh} - self.marked(BEGUN)
        return RunOrder(max(self.marked(FINISHED) | unmarked, default=0))

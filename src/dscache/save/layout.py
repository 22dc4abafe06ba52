"""The interface to how a saved dataset lies in its folder, which is all that differs between the file formats.

`ArrowLayout` is what `load_from_disk` opens. `parquet_layout.py` has what `load_dataset` opens.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from dscache.save import existing, switch
from dscache.save.format import ARROW, SavedSplit, ShardNames
from dscache.save.source_rows import SplitSource
from dscache.save.target import Target


@dataclass(frozen=True)
class SaveLayout(ABC):
    target: Target
    format: ClassVar[str]

    @abstractmethod
    def prepare(self, sources: list[SplitSource], *, append: bool) -> list[str]:
        """Return the name of the split that each source becomes. Raises if the target cannot take them."""

    @abstractmethod
    def shard_names(self, split: str) -> ShardNames: ...

    @abstractmethod
    def saved(self, splits: list[str]) -> dict[str, SavedSplit | None]:
        """What the target holds in this format, for each split that it has and each of `splits`."""

    @abstractmethod
    def is_damaged(self, split: str) -> bool:
        """Whether a split has shards of a finished save, but no readable record of which ones count."""

    @abstractmethod
    def is_changed(self, splits: dict[str, SavedSplit]) -> bool:
        """Whether these splits have other names or shards than the saved ones."""

    @abstractmethod
    def publish(self, splits: dict[str, SavedSplit], note: Callable[[str], object]) -> None:
        """Make these splits, whose shards are all written, the dataset at the target, and remove the old one."""

    @abstractmethod
    def is_present(self) -> bool:
        """Whether the target holds a dataset in this format."""

    @abstractmethod
    def remove(self) -> None:
        """Remove the dataset in this format, if there is one, once that in the other format has been published."""


class ArrowLayout(SaveLayout):
    format = ARROW

    def prepare(self, sources: list[SplitSource], *, append: bool) -> list[str]:
        splits = [source.split for source in sources]
        with self.target.writing():
            switch.finish_stopped_switch(self.target)
        existing.refuse_obstacles(self.target, splits)
        if append:
            existing.refuse_to_append_to(self.target, splits)
        return splits

    def shard_names(self, split: str) -> ShardNames:
        return ShardNames(split, "data", ARROW)

    def saved(self, splits: list[str]) -> dict[str, SavedSplit | None]:
        return {name: existing.read_saved(self.target, name) for name in [*existing.splits_in(self.target), *splits]}

    def is_damaged(self, split: str) -> bool:
        return existing.is_damaged(self.target, split)

    def is_changed(self, splits: dict[str, SavedSplit]) -> bool:
        return bool(switch.changed_splits(self.target, splits))

    def publish(self, splits: dict[str, SavedSplit], note: Callable[[str], object]) -> None:
        if self.target.name.lower().endswith(".parquet"):
            note('This is a folder of Arrow files, despite its name. For Parquet files, pass format="parquet".')
        switch.publish(self.target, splits)
        self.target.renew_downloads(splits)

    def is_present(self) -> bool:
        return bool(existing.splits_in(self.target))

    def remove(self) -> None:
        switch.publish(self.target, {})

"""Memory-mapped blocks whose files `Dataset.cache_files` does not list.

Other code acts on that list. People delete its files to free a result, and stock steps cache only if it has any. So a
result must list neither the files that it shares with its input, nor any file where stock's result is in memory.
`datasets` lists the path of each block that is a `MemoryMappedTable`, and passes over every other kind of block.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from operator import itemgetter
from types import FrameType
from typing import Any

from datasets.table import InMemoryTable, MemoryMappedTable, TableBlock, list_table_cache_files

_METHODS = (
    "add_column",
    "append_column",
    "cast",
    "combine_chunks",
    "drop",
    "filter",
    "flatten",
    "remove_column",
    "rename_columns",
    "replace_schema_metadata",
    "select",
    "set_column",
)


class MaskedTable(TableBlock):  # type: ignore[misc]
    """A block with the rows of `mapped`, which `cache_files` lists as the file of `shown`, or not at all.

    With `is_repeat` it is not listed, because an earlier block lists the same file. Slicing clears that flag, as it may
    drop the earlier block.
    """

    def __init__(
        self, mapped: MemoryMappedTable, shown: MemoryMappedTable | None, is_repeat: bool = False, file: object = None
    ) -> None:
        self.__dict__.update(vars(mapped))  # The base class would index all its record batches again.
        self.mapped, self.shown, self.is_repeat = mapped, shown, is_repeat
        self.file = file or _file_at(mapped.path)

    @property
    def has_lost_its_file(self) -> bool:
        """Whether the file was deleted or replaced. The mapping still has the rows."""
        return (now := _file_at(self.mapped.path)) is None or now != self.file

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Pass for a `MemoryMappedTable` in `isinstance`, but only when the block is to be listed."""
        is_listed = (self.shown is not None and not self.is_repeat) or _is_checking_a_save(sys._getframe(1))
        return MemoryMappedTable if is_listed else MaskedTable

    @property
    def path(self) -> str:
        is_own = self.shown is None or _is_checking_a_save(sys._getframe(1))
        return str((self.mapped if is_own else self.shown).path)  # type: ignore[union-attr]

    def slice(self, offset: int = 0, length: int | None = None) -> TableBlock:
        return masked_like(self, self.mapped.slice(offset, length))

    def __copy__(self) -> MaskedTable:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> MaskedTable:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by path, or by value if the file is gone. Without dscache, it unpickles as the plain block."""
        if self.has_lost_its_file:
            return InMemoryTable, (self.table,)
        return _UNPICKLER, ((self.mapped, self.shown, self.is_repeat),)


def _keeping_the_mask(name: str) -> Callable[..., TableBlock]:
    def call(block: MaskedTable, *arguments: Any, **options: Any) -> TableBlock:
        return masked_like(block, getattr(block.mapped, name)(*arguments, **options), is_repeat=block.is_repeat)

    return call


for _name in _METHODS:
    setattr(MaskedTable, _name, _keeping_the_mask(_name))


def unmasked(table: Any) -> Any:
    return table.mapped if type(table) is MaskedTable else table


def masked_like(block: TableBlock, mapped: MemoryMappedTable, *, is_repeat: bool = False) -> TableBlock:
    """Wrap `mapped`, another table of a block's file, so that it is listed as that block is."""
    shown, file = _shown(block), getattr(block, "file", None)
    if shown is unmasked(block):
        return MaskedTable(mapped, mapped, is_repeat, file) if is_repeat else mapped
    return MaskedTable(mapped, shown, is_repeat, file)


def listed_once(bands: list[list[TableBlock]]) -> list[list[TableBlock]]:
    """Mask the blocks that repeat a file, so that `cache_files` lists each file once and a loop can delete them."""
    seen: set[str] = set()

    def once(block: TableBlock) -> TableBlock:
        if (shown := _shown(block)) is None:
            return block
        is_repeat = shown.path in seen
        seen.add(shown.path)
        if is_repeat == getattr(block, "is_repeat", False):
            return block
        return masked_like(block, unmasked(block), is_repeat=is_repeat)

    return [list(map(once, band)) for band in bands]


def _shown(block: TableBlock) -> MemoryMappedTable | None:
    return block.shown if type(block) is MaskedTable else block


def _file_at(path: str) -> tuple[int, int] | None:
    """The device and inode at a path, or None. No other file can get those of one that is mapped."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _is_checking_a_save(frame: FrameType | None) -> bool:
    """Whether the stock `save_to_disk` is listing the files, to refuse a folder that holds one.

    It must see them all. Otherwise it would write over an input's files while it reads the result from them.
    """
    while frame and frame.f_code is list_table_cache_files.__code__:
        frame = frame.f_back
    caller = frame.f_back if frame and frame.f_code.co_name == "cache_files" else None
    if caller is None or caller.f_code.co_name != "save_to_disk":
        return False
    return str(caller.f_globals.get("__name__")).startswith("datasets.")


def _unpickle_block(parts: tuple[MemoryMappedTable, MemoryMappedTable | None, bool]) -> MaskedTable:
    return MaskedTable(*parts)


class _Call:
    """Pickles as a call, which is made when the pickle is opened."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call

    def __call__(self) -> None:
        """Do nothing. Pickle only checks that what stands for a function can be called."""


# `dscache._unpickle_block` where dscache is installed. Elsewhere, a function that takes the first part.
_PACKAGE = _Call(import_module, _Call(getattr, _Call(find_spec, "dscache"), "name", "builtins"))
_UNPICKLER = _Call(getattr, _PACKAGE, _unpickle_block.__name__, itemgetter(0))

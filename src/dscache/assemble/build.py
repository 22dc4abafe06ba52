"""Opens a result's layout as datasets, whose `cache_files` list what those of the stock method would."""

from __future__ import annotations

import copy
import os
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Split
from datasets.table import InMemoryTable, MemoryMappedTable, Table, TableBlock

from dscache.fs.files import takes_stock_files
from dscache.step import GeneratorStep, Step
from dscache.store import results
from dscache.store.cache import Version
from dscache.store.format import SplitLayout
from dscache.store.results import Layout
from dscache.tables import blocks, hf
from dscache.tables.masked import MaskedTable
from dscache.tables.view import DatasetView


def load(step: Step, layout: Layout, version: Version | None = None) -> list[Dataset]:
    """Open a layout as one dataset for each split. One with no file to list gets a small one, in `version`."""
    if isinstance(step, GeneratorStep):
        name = step.split and Split(str(step.split))
        return [_build(step, layout, split, None, version, name) for split in layout.splits if split]
    datasets = []
    for view, split in zip(step.source.views, layout.splits):
        if split:
            datasets.append(hf.carry_over(view.dataset, _build(step, layout, split, view, version, view.dataset.split)))
        elif step.options.remove_columns and not view.rows:
            datasets.append(view.dataset.remove_columns(list(step.options.remove_columns)))
        else:
            datasets.append(copy.deepcopy(view.dataset))  # Tables are immutable, so this copies none.
    return datasets


def _build(
    step: Step, layout: Layout, split: SplitLayout, view: DatasetView | None, version: Version | None, name: Any
) -> Dataset:
    used = {extent.file for extents in split.columns.values() for extent in extents} | {split.indices}
    tables = {file: MemoryMappedTable.from_file(str(layout.files[file].path)) for file in used if file is not None}
    columns = {}
    for column, extents in split.columns.items():
        if extents or view is None:
            columns[column] = [hf.Segment(tables[e.file], e.column, e.offset, e.length) for e in extents]
        else:
            columns[column] = view.segments[column] * split.copies
    files = CacheFiles.of(step, view, [table.path for table in tables.values()], version, split.fingerprint)
    indices = None if split.indices is None else files.mask(tables[split.indices])
    info = view.dataset.info if view else DatasetInfo()
    return hf.dataset_of(_table(columns, split.features, files), split.features, info, name, indices, split.fingerprint)


def _table(columns: dict[str, list[hf.Segment]], features: dict[str, str], files: CacheFiles) -> Table:
    if not columns:
        return InMemoryTable(pa.table({}))
    table, bands = blocks.join(columns, hf.schema_from_texts(features))
    masked = list(map(files.mask_band, bands))
    return blocks.Joined(table, masked).with_lead(masked[0][0])


@dataclass(frozen=True)
class CacheFiles:
    """Decides what one split's `cache_files` lists. `listed` is None if the stock result would be in memory."""

    listed: set[str] | None
    version: Version | None
    fingerprint: str

    @classmethod
    def of(
        cls, step: Step, view: DatasetView | None, own: Collection[str], version: Version | None, fingerprint: str
    ) -> CacheFiles:
        """Choose the files to list: a map's own, and for a filter also its input's, as with `datasets`."""
        of_input = {file["filename"] for file in view.dataset.cache_files} if view else set()
        if (view and not of_input) or (step.options.keep_in_memory and not step.is_filter):
            return cls(None, version, fingerprint)
        paths = set(own).difference(hf.files_of(view.dataset) if view else ())
        can_write = cache(takes_stock_files)  # Stock steps write beside the first file.
        listed = {path for path in (paths | of_input if step.is_filter else paths) if can_write(os.path.dirname(path))}
        return cls(listed, version, fingerprint)

    def mask(self, block: MemoryMappedTable) -> TableBlock:
        return block if block.path in (self.listed or ()) else MaskedTable(block, None)

    def mask_band(self, band: list[MemoryMappedTable]) -> list[TableBlock]:
        """Hide the unlisted files in a band of rows, and give it a stand-in if that leaves none.

        Without any file, a later stock step would build its whole result in memory.
        """
        if self.listed is not None and not any(block.path in self.listed for block in band):
            return [MaskedTable(band[0], self._stand_in), *map(self.mask, band[1:])]
        return list(map(self.mask, band))

    @cached_property
    def _stand_in(self) -> MemoryMappedTable:
        """A small file for the result to list. It has a row, so it stays mapped and clean-up sees it in use."""
        batch = pa.record_batch({"fingerprint": [self.fingerprint]})
        version = self.version if self.version and takes_stock_files(self.version.folder) else None
        return MemoryMappedTable.from_file(str(results.write_columns(version, batch.schema, [batch]).path))

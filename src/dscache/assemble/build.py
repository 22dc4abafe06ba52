"""Opening a layout as datasets."""

from __future__ import annotations

import copy

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Split
from datasets.table import InMemoryTable, MemoryMappedTable, Table

from dscache.assemble.cache_files import CacheFiles
from dscache.step import GeneratorStep, Step
from dscache.store.cache import Version
from dscache.store.format import SplitLayout
from dscache.store.results import Layout
from dscache.tables import blocks, hf
from dscache.tables.view import DatasetView


def load(step: Step, layout: Layout, version: Version | None = None) -> list[Dataset]:
    """One dataset for each split. One that has no file of its own gets a small one, in `version` if that is given."""
    if isinstance(step, GeneratorStep):
        return [_build(step, layout, split, None, version) for split in layout.splits if split]
    datasets = []
    for view, split in zip(step.source.views, layout.splits):
        if split:
            datasets.append(hf.carry_over(view.dataset, _build(step, layout, split, view, version)))
        elif step.options.remove_columns and not view.rows:
            datasets.append(view.dataset.remove_columns(list(step.options.remove_columns)))
        else:
            datasets.append(copy.deepcopy(view.dataset))  # Tables are immutable, so this copies none.
    return datasets


def _build(
    step: Step, layout: Layout, split: SplitLayout, view: DatasetView | None, version: Version | None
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
    if view:
        info, name = view.dataset.info, view.dataset.split
    else:
        assert isinstance(step, GeneratorStep)
        info, name = DatasetInfo(), step.split and Split(str(step.split))
    return hf.dataset_of(_table(columns, split.features, files), split.features, info, name, indices, split.fingerprint)


def _table(columns: dict[str, list[hf.Segment]], features: dict[str, str], files: CacheFiles) -> Table:
    if not columns:
        return InMemoryTable(pa.table({}))
    table, bands = blocks.join(columns, hf.schema_from_texts(features))
    masked = list(map(files.mask_band, bands))
    return blocks.Joined(table, masked).with_lead(masked[0][0])

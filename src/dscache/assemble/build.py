"""Opening a layout as datasets."""

from __future__ import annotations

import copy
import os
from typing import Any

import pyarrow as pa
from datasets import Dataset, DatasetInfo, Split
from datasets.table import InMemoryTable, MemoryMappedTable, Table

from dscache.files import is_writable
from dscache.step import GeneratorStep, Step
from dscache.store import results
from dscache.store.format import SplitLayout
from dscache.store.results import Layout
from dscache.tables import blocks, hf
from dscache.tables.view import DatasetView


def load(step: Step, layout: Layout) -> list[Dataset]:
    """One dataset for each split."""
    if isinstance(step, GeneratorStep):
        name = step.split and Split(str(step.split))
        return [_build(layout, split, None, name) for split in layout.splits if split]
    datasets = []
    for view, split in zip(step.source.views, layout.splits):
        if split:
            datasets.append(hf.carry_over(view.dataset, _build(layout, split, view, view.dataset.split)))
        elif step.options.remove_columns and not view.rows:
            datasets.append(view.dataset.remove_columns(list(step.options.remove_columns)))
        else:
            datasets.append(copy.deepcopy(view.dataset))  # Tables are immutable, so this copies none.
    return datasets


def _build(layout: Layout, split: SplitLayout, view: DatasetView | None, name: Any) -> Dataset:
    used = {extent.file for extents in split.columns.values() for extent in extents} | {split.indices}
    tables = {file: MemoryMappedTable.from_file(str(layout.files[file].path)) for file in used if file is not None}
    columns = {}
    for column, extents in split.columns.items():
        if extents or view is None:
            columns[column] = [hf.Segment(tables[e.file], e.column, e.offset, e.length) for e in extents]
        else:
            columns[column] = view.segments[column] * split.copies
    indices = None if split.indices is None else tables[split.indices]
    info = view.dataset.info if view else DatasetInfo()
    return hf.dataset_of(_table(columns, split.features), split.features, info, name, indices, split.fingerprint)


def _table(columns: dict[str, list[hf.Segment]], features: dict[str, str]) -> Table:
    if not columns:
        return InMemoryTable(pa.table({}))
    schema = hf.schema_from_texts(features)
    table, bands = blocks.join(columns, schema)
    if not is_writable(os.path.dirname(path := bands[0][0].path)):  # Stock steps write beside the first file.
        bands.insert(0, [blocks.empty_block(str(results.write_columns(None, schema, []).path), schema)])
    return blocks.Joined(table, bands).with_lead(path)

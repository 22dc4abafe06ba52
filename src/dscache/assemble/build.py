"""Opening a layout as datasets."""

from __future__ import annotations

import copy
import os
from typing import Any

from datasets import Dataset, DatasetInfo, Features, Split
from datasets.table import MemoryMappedTable

from dscache.files import is_writable
from dscache.step import GeneratorStep, Step
from dscache.store import results
from dscache.store.format import SplitLayout
from dscache.store.results import Layout
from dscache.tables import hf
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
    info = view.dataset.info.copy() if view else DatasetInfo()
    info.features = Features({column: hf.load_feature(text) for column, text in split.features.items()})
    indices = None if split.indices is None else tables[split.indices]
    first = next((segments[0].block.path for segments in columns.values()), None)
    lead = None if first is None or is_writable(os.path.dirname(first)) else _empty_table(info.features)
    return hf.build_dataset(columns, info, name, indices, split.fingerprint, lead)


def _empty_table(features: Features) -> MemoryMappedTable:
    return MemoryMappedTable.from_file(str(results.write_columns(None, features.arrow_schema, []).path))

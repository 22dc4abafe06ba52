"""Builds the media and label columns of a loaded folder, and a `Dataset` from columns."""

from __future__ import annotations

import os
import re

import pyarrow as pa
import pyarrow.compute as pc
from datasets import ClassLabel, Dataset, DatasetInfo, Features, NamedSplit

from dscache.folder.kinds import FEATURES
from dscache.fs.files import digest_json
from dscache.tables import arrays, digests
from dscache.tables.encode import Encoded

Columns = dict[str, Encoded]


def media_column(root: str, file_names: pa.Array, kind: str) -> Encoded:
    """A media column, with a path in each row. The name of a sidecar may start with `../`.

    It is built in Arrow, since `Audio` would import torch to encode a path.
    """
    inside = file_names if os.sep == "/" else pc.replace_substring(file_names, "/", os.sep)
    paths = pc.binary_join_element_wise(os.path.join(root, ""), inside, "")
    if pc.any(pc.starts_with(file_names, "../")).as_py():
        paths = pa.array([path and os.path.normpath(path) for path in paths.to_pylist()], pa.string())
    storage = arrays.struct({"bytes": pa.nulls(len(paths), pa.binary()), "path": paths}, arrays.null_mask(paths))
    return Encoded(storage, FEATURES[kind]())


def label_column(labels: list[str | None]) -> Encoded:
    classes = sorted(filter(None, set(labels)))
    numbers = pc.index_in(pa.array(labels, pa.string()), pa.array(classes, pa.string()))
    return Encoded(numbers.cast(pa.int64()), ClassLabel(names=classes))


def dataset_of(columns: Columns, rows: slice, contents: str, split: str | None) -> Dataset:
    """Some rows as a `Dataset`.

    Its fingerprint covers `contents`, the digests of their files, so that caches of `datasets` never go stale.
    """
    features = Features({name: column.feature for name, column in columns.items()})
    values = [column.array[rows] for column in columns.values()]
    held = [features.to_dict(), digests.digest_chunks(values), contents]
    named = NamedSplit(split) if split and re.fullmatch(r"\w+(\.\w+)*", split) else None  # It takes no other names.
    table = pa.table(values, schema=features.arrow_schema)
    return Dataset(table, info=DatasetInfo(features=features), split=named, fingerprint=digest_json(held))

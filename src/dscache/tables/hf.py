"""Holds every use of a private or undocumented name of `datasets`, so that a new release can break only this file."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import datasets
import pyarrow as pa
from datasets import Dataset, Features, IterableDataset
from datasets import iterable_dataset as _stages
from datasets.features import features as _features
from datasets.formatting import get_formatter
from datasets.table import ConcatenationTable, InMemoryTable, MemoryMappedTable, Table, cast_array_to_feature
from datasets.utils.file_utils import is_remote_url, xgetsize, xopen
from datasets.utils.py_utils import asdict, convert_file_size_to_int

from dscache.tables.masked import unmasked

__all__ = ["asdict", "cast_array_to_feature", "convert_file_size_to_int", "is_remote_url", "xgetsize", "xopen"]

Feature = Any
Json: Any = getattr(datasets, "Json", None)  # Not in older releases.
DECODER_SOURCE = "_hf_encoded"  # Where a decoder of audio or video keeps its path and bytes.
NO_FORMAT: dict[str, Any] = {
    "_format_type": None,
    "_format_kwargs": {},
    "_format_columns": None,
    "_output_all_columns": False,
}
arrow_type = _features.get_nested_type
feature_of = _features.generate_from_arrow_type
to_python = _features.cast_to_python_objects
needs_decoding = _features.require_decoding


def dump_feature(feature: Feature) -> str:
    is_plain = type(feature) is datasets.Value and feature.id is None
    return _dump_plain(feature.dtype) if is_plain else _dump(feature)


def _dump(feature: Feature) -> str:
    return json.dumps(Features({"": feature}).to_dict()[""])


@lru_cache(maxsize=256)
def _dump_plain(dtype: str) -> str:
    """The JSON of a plain `Value`. It is cached because a wide table has hundreds of these."""
    return _dump(datasets.Value(dtype))


@lru_cache(maxsize=1024)
def load_feature(text: str) -> Feature:
    return Features.from_dict({"": json.loads(text)})[""]


def decode(feature: Feature, value: Any) -> Any:
    return _features.decode_nested_example(feature, value)


def download_folder(path: str) -> str:
    """Where `load_from_disk` puts its copy of a folder of a remote file system."""
    return str(Dataset._build_local_temp_path(path))


def fingerprint_of(dataset: Dataset) -> str:
    return str(dataset._fingerprint)


def features_of(dataset: Dataset) -> dict[str, Feature]:
    """A dataset's features in the order of its columns, without the deep copy that `Dataset.features` makes."""
    features = dataset.info.features
    return {name: features[name] for name in dataset.column_names}


def indices_of(dataset: Dataset) -> Table | None:
    return unmasked(dataset._indices)


def batches_of(table: Table) -> tuple[list[pa.RecordBatch], Any]:
    """A table's record batches that have rows, and the row at which each starts."""
    return table._batches, table._offsets


def format_of(dataset: Dataset) -> dict[str, Any]:
    """A dataset's format, under the names that `state.json` gives it."""
    return {name: getattr(dataset, name) for name in NO_FORMAT}


def formatter(kind: str | None, options: dict[str, Any], features: Features) -> Any:
    return get_formatter(kind, features=features, **options)


def carry_over(source: Dataset, result: Dataset) -> Dataset:
    """Give a result its input's format, which gains the new columns. Unlike `set_format`, this hashes nothing."""
    vars(result).update(format_of(source), _format_kwargs=dict(source._format_kwargs))
    if source._format_columns is not None:
        unformatted = set(source.column_names) - set(source._format_columns)
        result._format_columns = sorted(set(result.column_names) - unformatted)
    return result


def unformatted(dataset: Dataset) -> Dataset:
    """A copy of a dataset without its format, transform or search indexes."""
    plain = copy.copy(dataset)
    vars(plain).update(NO_FORMAT, _indexes={})
    return plain


def bytes_in_memory(dataset: Dataset) -> int:
    """The bytes of a dataset that a pickle would have to copy, because no file holds them."""
    bands = getattr(dataset.data, "blocks", [[dataset.data]])
    tables = [*(block for band in bands for block in band), dataset._indices]
    copied = (it for it in tables if isinstance(it, InMemoryTable) or getattr(it, "has_lost_its_file", False))
    return sum(table.nbytes for table in copied)


def blocks_of(dataset: Dataset) -> list[list[Any]]:
    """The tables that a dataset is made of, as bands of rows with tables side by side."""
    return [band for band in _bands(dataset.data) if band]


def _bands(data: Table) -> list[list[Any]]:
    return [list(map(unmasked, band)) for band in (data.blocks if isinstance(data, ConcatenationTable) else [[data]])]


def makings_of(
    dataset: Dataset, digest_file: Callable[[str], str], shows_file: Callable[[Any], object]
) -> tuple[Any, ...]:
    """All that decides what a dataset gives, for hashing. A mapped table is its file's digest and its replays."""
    tables = [
        [(digest_file(str(block.path)), block.replays) if shows_file(block) else block.table for block in band]
        for band in _bands(dataset.data)
    ]
    return tables, indices_of(dataset), dataset.features, dataset.format, dataset._indexes


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one column of a memory-mapped table."""

    block: MemoryMappedTable
    column: str
    offset: int
    length: int


def dataset_of(
    table: Table, features: dict[str, str], info: Any, split: Any, indices: Table | None, fingerprint: str
) -> Dataset:
    """Build a `Dataset` on a table with these features, without the constructor's slow conversions and copies."""
    info = copy.copy(info)
    info.features = None
    dataset = Dataset(
        InMemoryTable(pa.table({})), info=info, split=split, indices_table=indices, fingerprint=fingerprint
    )
    dataset._data = table
    dataset._info.features = Features({name: _own(load_feature(text)) for name, text in features.items()})
    return dataset


def _own(feature: Feature) -> Feature:
    return copy.copy(feature) if type(feature) is datasets.Value else copy.deepcopy(feature)


def schema_from_texts(features: dict[str, str]) -> pa.Schema:
    """Build the same schema as `schema_of`, from features in the JSON of `dump_feature`."""
    metadata = {"info": {"features": {name: json.loads(text) for name, text in features.items()}}}
    types = {name: _type_from_text(text) for name, text in features.items()}
    return pa.schema(types, {"huggingface": json.dumps(metadata)})


@lru_cache(maxsize=1024)
def _type_from_text(text: str) -> pa.DataType:
    return arrow_type(load_feature(text))


def schema_of(features: dict[str, Feature]) -> pa.Schema:
    """The Arrow schema of some features, with the features in its metadata so that a file can be opened on its own."""
    return Features(features).arrow_schema


def files_of(dataset: Dataset) -> list[str]:
    """The files that a dataset reads its rows from, whether or not `cache_files` lists them."""
    tables = [*(block for band in blocks_of(dataset) for block in band), indices_of(dataset)]
    return [table.path for table in tables if isinstance(table, MemoryMappedTable)]


def take_rows_from(dataset: Dataset, equal: Dataset) -> None:
    """Point a dataset at the table and indices of another that has the same features."""
    dataset._data, dataset._indices = equal._data, equal._indices


def unshare_info(dataset: Dataset) -> None:
    """Let the features of a shallow copy be changed without changing those of the original."""
    dataset._info = dataset.info.copy()


def carry_position(source: IterableDataset, derived: IterableDataset) -> None:
    """Give a derived stream its source's epoch and loaded state, which each method of a stream forgets."""
    derived.set_epoch(source.epoch)
    derived._starting_state_dict = source._starting_state_dict


def decodes_last(stream: IterableDataset) -> bool:
    """Whether a stream's decoding can still be switched off, because no `map` or `filter` has decoded it."""
    return bool(stream._ex_iterable.iter_arrow) or not stream._ex_iterable.is_typed


OnDecodingError = Callable[[int, dict[str, Any], Exception], None]


def iterate_past_decoding_errors(stream: IterableDataset, on_error: OnDecodingError) -> Iterator[Any]:
    """Iterate over a stream, handing each row that a `map` or `filter` cannot decode to `on_error` instead."""
    if stream._ex_iterable.iter_arrow:  # No such step is in it.
        return (row for row in stream)
    return (row for _, row in _going_on(stream._prepare_ex_iterable_for_iteration(), on_error))


def _going_on(stage: Any, on_error: OnDecodingError) -> Any:
    """A copy of the stages of a stream, with a guard around each one that decodes."""
    stage = copy.copy(stage)
    for name, value in list(vars(stage).items()):
        if isinstance(value, _stages._BaseExamplesIterable):
            setattr(stage, name, _going_on(value, on_error))
        elif isinstance(value, list) and value and isinstance(value[0], _stages._BaseExamplesIterable):
            setattr(stage, name, [_going_on(inner, on_error) for inner in value])
    if isinstance(stage, _stages.FormattedExamplesIterable) and stage.features and needs_decoding(stage.features):
        return _DecodingGuard(stage, on_error)
    return stage


class _DecodingGuard:
    """Wraps a stream's stage, and restarts it on the rest of its input when a decoding error has ended it."""

    def __init__(self, stage: Any, on_error: OnDecodingError) -> None:
        self._stage, self._on_error = stage, on_error

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def __iter__(self) -> Iterator[Any]:
        stage = copy.copy(self._stage)
        rows = stage.ex_iterable = _SingleRows(self._stage.ex_iterable)
        while True:
            try:
                yield from stage
                return
            except Exception as error:
                if rows.current is None or isinstance(error, ImportError):  # No fault of a row's.
                    raise
                row, rows.current = rows.current, None
                self._on_error(rows.count - 1, row.to_pylist()[0] if isinstance(row, pa.Table) else row, error)


class _SingleRows:
    """Feeds a stage one row at a time. `current` is that row, or None while the input is making the next."""

    def __init__(self, inner: Any) -> None:
        self.is_typed, self.iter_arrow = inner.is_typed, inner.iter_arrow and self.__iter__
        self._iter_arrow = self.__iter__
        self.count = 0
        self.current: Any = None
        if inner.iter_arrow:
            self._rows = ((key, table.slice(row, 1)) for key, table in inner.iter_arrow() for row in range(len(table)))
        else:
            self._rows = (item for item in inner)

    def __iter__(self) -> _SingleRows:
        return self

    def __next__(self) -> tuple[Any, Any]:
        self.current = None
        key, self.current = next(self._rows)
        self.count += 1
        return key, self.current

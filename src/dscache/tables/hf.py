"""Holds every use of a private or undocumented name of `datasets`, so that a new release can break only this file."""

from __future__ import annotations

import copy
import json
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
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

    def guarded(it: Any) -> Any:
        decodes = isinstance(it, _stages.FormattedExamplesIterable) and it.features and needs_decoding(it.features)
        return _DecodingGuard(it, on_error) if decodes else it

    return _copied(stage, guarded)


def _copied(stage: Any, adapt: Callable[[Any], Any] = lambda stage: stage) -> Any:
    """A copy of a stream's stage and of all the stages before it, each passed through `adapt`."""
    if not isinstance(stage, _stages._BaseExamplesIterable):
        return stage
    stage = copy.copy(stage)
    for name, value in list(vars(stage).items()):
        if isinstance(value, _stages._BaseExamplesIterable):
            setattr(stage, name, _copied(value, adapt))
        elif isinstance(value, list) and value and isinstance(value[0], _stages._BaseExamplesIterable):
            setattr(stage, name, [_copied(inner, adapt) for inner in value])
    return adapt(stage)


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


# Cached streams. Their stages are those of `datasets`, which get each result from a pass in place of the function.

MASK = _stages.FilteredExamplesIterable.mask_column_name
DROPPED = "===DROPPED==="  # In a map's output: true for a row that failed, and is left out.
_NewReader = Callable[[bool, tuple[int, ...]], Any]  # Takes whether the rows come as tables, and the shard.
_INPUT_STATE = "examples_iterable"


def is_formatted_as_tables(stream: IterableDataset) -> bool:
    return bool(stream._formatting and stream._formatting.is_table)


def table_output(output: Any, *, is_mask: bool) -> Any:
    """The output of a function on a table, as the Arrow that `datasets` would make of it."""
    if is_mask:
        return pa.array(output, pa.bool_()) if type(output).__name__ == "Series" else output
    return _stages._table_output_to_arrow(output)


def before_any_pass(stream: IterableDataset) -> dict[str, Any]:
    """The attributes of a stream that iterating changes, as they were when it was made."""

    def rewound(stage: Any) -> Any:
        if hasattr(stage, "_owned_loops_and_tasks"):
            stage._owned_loops_and_tasks = []
        return stage

    fresh = object.__new__(type(stream))
    vars(fresh).update(vars(stream), _ex_iterable=_copied(stream._ex_iterable, rewound), _epoch=0)
    fresh._starting_state_dict = None
    fresh._prepare_ex_iterable_for_iteration()
    return {"_ex_iterable": fresh._ex_iterable, "_state_dict": fresh._state_dict, "_IterableDataset__hffs_cache": {}}


def uncached_functions(stream: IterableDataset) -> list[Any]:
    """The functions of a stream's maps and filters that run on every pass, apart from those of `datasets` itself."""
    found = []

    def note(stage: Any) -> Any:
        if isinstance(stage, _stages.MappedExamplesIterable) and not isinstance(stage, _Served):
            function = getattr(stage, "mask_function", stage.function)
            while hasattr(function, "func"):
                function = function.func
            if not str(getattr(function, "__module__", "")).startswith("datasets."):
                found.append(function)
        return stage

    _copied(stream._ex_iterable, note)
    return found


def served_by(stream: IterableDataset, new_reader: _NewReader) -> IterableDataset:
    """Have a stream's last map or filter get its results from a `stream.reader.Reader`."""
    stream._ex_iterable = _served(stream._ex_iterable, new_reader)
    return stream


def _served(stage: Any, new_reader: _NewReader, shard: tuple[int, ...] = ()) -> Any:
    stage.__class__ = _ServedFilter if isinstance(stage, _stages.FilteredExamplesIterable) else _ServedMap
    stage.new_reader, stage.shard = new_reader, shard
    return stage


class _Served(_stages.MappedExamplesIterable):  # type: ignore[misc, unused-ignore]
    """A stage that runs a copy of the `stock` stage for each pass, on input that the pass reads ahead."""

    stock: Any
    new_reader: _NewReader
    shard: tuple[int, ...]

    def _init_state_dict(self) -> Any:
        state = super()._init_state_dict()
        state["type"] = self.stock.__name__
        return state

    def shuffle_data_sources(self, *args: Any, **kwargs: Any) -> Any:
        return _served(super().shuffle_data_sources(*args, **kwargs), self.new_reader)

    def shard_data_sources(self, num_shards: int, index: int, contiguous: bool = True) -> Any:
        return _served(super().shard_data_sources(num_shards, index, contiguous), self.new_reader, (num_shards, index))

    def reshard_data_sources(self) -> Any:
        return _served(super().reshard_data_sources(), self.new_reader)

    def _iter(self) -> Iterator[Any]:
        def rows(stage: Any, reader: Any) -> Iterator[Any]:
            stage.function, stage.ex_iterable = reader.serve, _ReadAhead(stage, reader)
            found: Iterator[Any] = stage._iter()
            return ((key, row) for key, row in found if not row.pop(DROPPED, False)) if reader.drops_rows else found

        return self._run(self.new_reader(False, self.shard), rows)

    def _iter_arrow(self, max_chunksize: int | None = None) -> Iterator[Any]:
        def tables(stage: Any, reader: Any) -> Any:
            stage.function = reader.serve
            if self.stock is _stages.FilteredExamplesIterable:
                stage.function = partial(_stages.add_mask, reader.serve, mask_column_name=MASK)
            return stage._iter_arrow(max_chunksize=max_chunksize)

        return self._run(self.new_reader(True, self.shard), tables)

    def _run(self, reader: Any, iterate: Callable[[Any, Any], Iterator[Any]]) -> Iterator[Any]:
        stage = _copied(self)  # Another pass may start meanwhile, and would reset the positions of shared stages.
        stage.__class__, stage.fn_kwargs = self.stock, {}
        stop = None
        try:
            try:
                reader.start()
                yield from iterate(stage, reader)
            except BaseException as error:
                stop = type(error)
                if hasattr(stage.ex_iterable, "close"):
                    stage.ex_iterable.close()  # A traceback would keep the passes of earlier stages open.
                reader.close(error)
                raise
            reader.close(None)
        except KeyboardInterrupt as interrupt:  # It may have come just before `close`.
            reader.close(interrupt)
            if stop is not GeneratorExit and not isinstance(interrupt.__context__, GeneratorExit):
                raise
            reader.interrupt_again()


class _ServedMap(_Served):
    stock = _stages.MappedExamplesIterable


class _ServedFilter(_Served, _stages.FilteredExamplesIterable):  # type: ignore[misc, unused-ignore]
    stock = _stages.FilteredExamplesIterable


class _Position:
    """A stream's position as it was at some row. It becomes the dict that it stands for when it is copied."""

    pickled = b""  # That is the quickest way to copy a small dict. It stays in memory.

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


class _ReadAhead:
    """The input of a stock stage. A pass reads it ahead, yet its position is always that of the row handed on."""

    def __init__(self, stage: Any, reader: Any) -> None:
        self._stage, self._input, self._reader = stage, stage.ex_iterable, reader
        self._position: _Position | None = None
        self._inputs: Any = None

    def load_state_dict(self, state: Any) -> Any:
        return self._input.load_state_dict(state)

    def state_dict(self) -> Any:
        return pickle.loads(self._position.pickled) if self._position else self._input.state_dict()

    def __iter__(self) -> Iterator[Any]:
        state, position = self._stage._state_dict or {}, _Position()
        first = state.get("previous_state_example_idx", 0)
        self._inputs = self._batches(first) if self._stage.batched else self._rows(first)
        for rows, position.pickled in self._reader.read_ahead(self._inputs):
            state[_INPUT_STATE] = self._position = position
            yield from rows
        state[_INPUT_STATE], self._position = self._input._state_dict, None

    def close(self) -> None:
        if self._inputs:
            self._inputs.close()

    def _rows(self, first: int) -> Any:
        """Yield each row with the position after it, and then the input, index and size of its call."""
        source, dumps = self._input, pickle.dumps
        for index, (key, row) in enumerate(source, first):
            row = dict(row)
            yield (((key, row),), dumps(source._state_dict)), row, index, 1

    def _batches(self, first: int) -> Any:
        """Yield the same for each batch."""
        stage, rows = self._stage, iter(self._input)
        size = stage.batch_size if stage.batch_size and stage.batch_size > 0 else None
        formatter = get_formatter(stage.formatting.format_type) if stage.formatting else None
        while (some := list(islice(rows, size))) and not (stage.drop_last_batch and len(some) < (size or 0)):
            batch = _stages._examples_to_batch([row for _, row in some])
            if isinstance(formatter, _stages.TensorFormatter):
                batch = formatter.recursive_tensorize(batch)
            yield (some, pickle.dumps(self._input._state_dict)), batch, list(range(first, first + len(some))), len(some)
            first += len(some)

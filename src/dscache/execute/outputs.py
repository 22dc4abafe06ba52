"""Interprets what a function returned by the rules of `Dataset.map`, and refuses what breaks them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from dscache.errors import BadType, BadValue
from dscache.execute.arguments import DELETED, Inputs, LazyValues, Tracked
from dscache.options import Options
from dscache.plan.signatures import FRAMES
from dscache.store.format import KEPT, Mode, OutputKey, Shape
from dscache.tables import hf, media
from dscache.tables.encode import Converted, Values, flatten

KEEP = "keep"  # The one column of a filter.
SET = "set"  # In place of a variant, until the values are packed.


@dataclass(frozen=True)
class Group:
    """Calls whose outputs have the same keys, with their values by column."""

    shape: Shape
    calls: np.ndarray
    counts: np.ndarray  # Of output rows, for each call.
    columns: dict[str, Values]


def grouped(inputs: Inputs, calls: np.ndarray, outputs: list[Any], options: Options) -> Iterator[Group]:
    """Sort the outputs of some calls into groups that have the same keys."""
    if inputs.for_filter:
        mask = (
            list(chain.from_iterable(map(_mask, outputs, inputs.block.lengths[calls]))) if inputs.batched else outputs
        )
        shape = Shape("replace", (OutputKey(KEEP, SET, True),))
        yield Group(shape, calls, inputs.block.lengths[calls], {KEEP: _truths(mask)})
    elif _are_plain(inputs, outputs):
        yield _group(inputs, ("merge", tuple((name, SET, True) for name in outputs[0]), ()), calls, outputs)
    else:
        reader, found = _OutputParser(inputs, options), dict[Hashable, tuple[list[int], list[Any]]]()
        for call, output in zip(calls.tolist(), outputs):
            pattern, values = reader.read(call, output)
            members = found.setdefault(pattern, ([], []))
            members[0].append(call)
            members[1].append(values)
        for pattern, (its_calls, its_values) in found.items():
            yield _group(inputs, pattern, np.array(its_calls), its_values)


def _are_plain(inputs: Inputs, outputs: list[Any]) -> bool:
    """Whether all outputs are dicts with the same keys and no row was changed. This usual case is tested quickly."""
    if inputs.format or inputs.edits or inputs.on_demand() or set(map(type, outputs)) != {dict}:
        return False
    return list(chain.from_iterable(outputs)) == list(outputs[0]) * len(outputs)  # No dict holds a key twice.


def _mask(output: Any, rows: int) -> list[Any]:
    values = output.to_pylist() if hasattr(output, "to_pylist") else output
    if isinstance(values, str | Mapping) or not hasattr(values, "__iter__") or getattr(values, "ndim", 1) == 0:
        raise BadType(f"A batched filter must return one boolean for each row, not {_describe(output)}.")
    if len(values := list(values)) != rows:
        raise BadValue(f"A batched filter returned {len(values)} booleans for {rows} rows. Return one for each row.")
    return values


def _truths(values: list[Any]) -> np.ndarray:
    try:
        if inspect.iscoroutine(values[0]):
            raise TypeError("it returned a coroutine, so make the filter an `async def` that awaits it")
        return np.frombuffer(bytearray(map(operator.truth, values)), bool)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BadType(f"A filter must return True or False for each row: {error}") from None


class _OutputParser:
    """Interprets outputs one call at a time, where they are not all plain dicts with the same keys."""

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.inputs, self.loaded = inputs, inputs.on_demand()
        self.edits_count = not inputs.format and options.input_columns is None
        self.retypes = inputs.batched and not options.try_original_type

    def read(self, call: int, output: Any) -> tuple[Any, Any]:
        """One call's output as a pattern (its mode, keys and deleted keys) and its values by name."""
        if output is None:
            return ("none", (), ()), {}
        if type(output) is not dict and not isinstance(output, Mapping):
            table = self._table(output)
            return ("table", tuple((name, SET, True) for name in table.column_names), (), table.schema), table
        values = self._own(call) if self.edits_count else {}
        deleted = tuple(name for name, value in values.items() if value is DELETED)
        entries = {name: (name, SET, False) for name, value in values.items() if value is not DELETED}
        row = output if isinstance(output, Tracked) and output.inputs is self.inputs and output.call == call else None
        if row is None or row.edits is not self.inputs.edits.get(call) or not self.edits_count:
            for name, value in (output if row is None else self._from_row(row)).items():
                kept = value is _UNREAD or self._is_untouched(name, value, call)
                entries[name] = name, KEPT if kept else SET, row is None or not self.edits_count
                values[name] = value
        mode: Mode = "replace" if self.inputs.format in FRAMES else "merge"
        return (mode, tuple(entries.values()), deleted), values

    def _own(self, call: int) -> dict[str, Any]:
        """The values that a call assigned to its input row, or changed there in place."""
        edits = self.inputs.edits.get(call, {})
        changed = {
            name: values[call] for name, values in self.loaded.items() if call in values and values.changed(call)
        }
        assigned = {name: value for name, value in edits.items() if not self._is_untouched(name, value, call)}
        return {**changed, **assigned}

    def _from_row(self, row: Tracked) -> dict[str, Any]:
        if self.edits_count:
            return {name: value for name, value in (row.edits or {}).items() if value is not DELETED}
        features, edits = self.inputs.view.features, row.edits or {}  # Under a format, it is a dict like any other.
        unread = {
            name for name in features if media.holds(features[name]) and row.call not in self.loaded.get(name, ())
        }
        return {name: _UNREAD if name in unread and name not in edits else row[name] for name in row}

    def _is_untouched(self, name: str, value: Any, call: int) -> bool:
        values: LazyValues | None = self.loaded.get(name)
        if values is None or call not in values or values[call] is not value:
            return False
        retyped = (self.inputs.format or self.retypes) and not media.holds(self.inputs.view.features[name])
        return not retyped and not values.changed(call)

    def _table(self, output: Any) -> pa.Table:
        kind = type(output).__module__.split(".")[0], type(output).__name__
        if not isinstance(output, pa.Table) and kind not in (("pandas", "DataFrame"), ("polars", "DataFrame")):
            raise BadType(
                f"The function returned {_describe(output)}. It must return a dict of columns, such as "
                '{"length": 3}, a table or None.'
            )
        table = output.to_arrow() if kind[0] == "polars" else output
        table = pa.Table.from_pandas(table) if kind[0] == "pandas" else table
        if not self.inputs.batched and table.num_rows != 1:
            raise BadValue(f"The function returned a table of {table.num_rows} rows for one row. Pass batched=True.")
        return table.replace_schema_metadata(None)


_UNREAD = object()


def _describe(output: Any) -> str:
    if inspect.iscoroutine(output):
        output.close()
        return "a coroutine (make the function itself an `async def` that awaits it)"
    return f"a value of type {type(output).__name__}"


def _group(inputs: Inputs, pattern: Any, calls: np.ndarray, values: list[Any]) -> Group:
    entries = [OutputKey(*entry) for entry in pattern[1]]
    if wrong := [entry.name for entry in entries if not isinstance(entry.name, str)]:
        raise BadType(f"The function returned the key {wrong[0]!r}. Column names must be strings.")
    columns = {name: list(map(operator.itemgetter(name), values)) for name, variant, _ in entries if variant == SET}
    counts = inputs.block.lengths[calls]
    if inputs.batched and columns:
        columns = {name: [_sequence(name, value) for value in column] for name, column in columns.items()}
        counts = np.array([_length(columns, place) for place in range(len(calls))], np.int64)
    if inputs.batched or pattern[0] == "table":
        columns = {name: _chained(column) for name, column in columns.items()}
    elif inputs.format == "arrow":
        columns = {name: list(map(_only_value, column)) for name, column in columns.items()}
    for name in [name for name in columns if _is_handed_back(inputs, name, calls, columns[name])]:
        del columns[name]
    entries = [entry if entry.name in columns else entry._replace(variant=KEPT) for entry in entries]
    return Group(Shape(pattern[0], tuple(entries), pattern[2]), calls, counts, columns)


def _is_handed_back(inputs: Inputs, name: str, calls: np.ndarray, values: Values) -> bool:
    """Whether calls read an input column and returned it unchanged, as in `return {**row, ...}`."""
    if name not in inputs or not isinstance(inputs[name][0], list):
        return False
    given, readers = inputs[name]
    same = all(map(operator.is_, values, map(given.__getitem__, calls.tolist())))
    return same and bool(np.frombuffer(readers, np.uint8)[calls].all())


def _only_value(value: Any) -> Any:
    return value.to_pylist()[0] if isinstance(value, pa.Array | pa.ChunkedArray) else value


def _sequence(name: str, value: Any) -> Any:
    if isinstance(value, pa.Array):
        return pa.chunked_array([value])
    if not isinstance(value, list | pa.ChunkedArray) and hasattr(value, "__array__"):
        value = hf.to_python(value)
    if not isinstance(value, list | tuple | np.ndarray | pa.ChunkedArray | Converted):
        raise BadType(
            f"With batched=True each column must be a list or an array with one value for each row, but {name!r} is "
            f"{_describe(value)}."
        )
    return value


def _length(columns: dict[str, list[Any]], place: int) -> int:
    lengths = {name: len(column[place]) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise BadValue(f"The columns of a batch are uneven, with the lengths {lengths}. Give each the same length.")
    return next(iter(lengths.values()))


def _chained(parts: list[Any]) -> Values:
    """The values of several batches as one sequence, without leaving numpy or Arrow where they agree."""
    first = parts[0]
    if all(isinstance(part, pa.ChunkedArray) and part.type == first.type for part in parts):
        return pa.chunked_array([chunk for part in parts for chunk in part.chunks], first.type)
    if converted := Converted.joined(parts):
        return converted
    if len(parts) == 1 and isinstance(first, np.ndarray):
        return first
    if all(isinstance(part, np.ndarray) and part.ndim == 1 and part.dtype == first.dtype for part in parts):
        return np.concatenate(parts)
    return first if len(parts) == 1 and isinstance(first, list) else flatten(parts)[0]


def refuse_some_none(modes: Collection[str]) -> None:
    """Raise if the function returned None for some rows and values for others."""
    if "none" in modes and len(modes) > 1:
        raise BadType(
            "The function returned None for some rows and a mapping for others. To drop rows, use cached_filter "
            "(or .filter). To leave a row as it is, return {}."
        )


def refuse_uneven(columns: dict[str, str], rows_in: int, rows_out: int) -> None:
    """Raise if a batch changed its count of rows while input columns are passed on beside its outputs."""
    if rows_in != rows_out and (kept := [name for name, variant in columns.items() if variant == KEPT]):
        raise BadValue(
            f"A batch of {rows_in} rows came back with {rows_out}, so its columns are uneven: {kept} still have "
            f"{rows_in}. Return those too, or pass remove_columns={kept}."
        )

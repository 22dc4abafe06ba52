"""Takes a stream's batches apart and joins their results again, for `per_row` and for rows that are skipped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from dscache.errors import BadValue, suggest
from dscache.stream.calls import Call, Result
from dscache.tables.hf import DROPPED


def select(batch: Call, places: Sequence[int]) -> Call:
    """The call on some rows of a batch."""
    given = {name: _take(column, places) for name, column in batch.given.items()}
    return Call(given, [batch.indices[place] for place in places], len(places))


def _take(column: Any, places: Sequence[int]) -> Any:
    return [column[place] for place in places] if isinstance(column, list) else column[list(places)]


def rows_of(batch: Call) -> list[Call]:
    """A call for each row of a batch. Its columns are lists of one value, whatever the other rows are."""
    columns = batch.given.items()
    return [Call({name: [it[place]] for name, it in columns}, [index], 1) for place, index in enumerate(batch.indices)]


def by_row(result: Result, rows: int, row_index: str | None) -> list[Result] | None:
    """Split a batch's result by input row. None if nothing says which row gave which outputs."""
    output = result.output
    columns = output if isinstance(output, dict) else {"": output}
    counts = {len(column) if hasattr(column, "__len__") else -1 for column in columns.values()}
    if len(counts) > 1 or -1 in counts:
        return None
    count = counts.pop() if counts else rows
    owned: list[list[int]] = [[place] for place in range(rows)]
    if row_index and output and isinstance(output, dict):
        owned = _owned(output, row_index, rows)
    elif rows == 1:
        owned = [list(range(count))]
    elif count != rows:
        return None
    found = []
    for place, own in enumerate(owned):
        part = {name: [column[number] for number in own] for name, column in columns.items()}
        edits = result.edits and {name: [column[place]] for name, column in result.edits.items()}
        if row_index in part:
            part[row_index] = [number - place for number in part[row_index]]
        found.append(Result(part if isinstance(output, dict) else part[""], result.kept, result.is_row, edits))
    return found


def _owned(output: dict[str, Any], row_index: str, rows: int) -> list[list[int]]:
    """For each input row, the places of its outputs."""
    if row_index not in output:
        raise BadValue(
            f"row_index names {row_index!r}, but the function returned the columns {list(output)}."
            f"{suggest(row_index, output)} It must return that column too."
        )
    owned: list[list[int]] = [[] for _ in range(rows)]
    for number, owner in enumerate(output[row_index]):
        if not (hasattr(owner, "__index__") and 0 <= owner < rows):
            raise BadValue(
                f"The column {row_index!r}, which row_index names, must give for each output row the place of its "
                f"input row in the batch: a whole number from 0 to {rows - 1}."
            )
        owned[owner].append(number)
    return owned


def join(pieces: Sequence[Call], row_index: str | None, *, is_filter: bool) -> Result:
    """The result of a batch, from calls on its consecutive rows. The rows of failed ones are marked to be dropped."""
    results = [None if piece.error else piece.outcome() for piece in pieces]
    done = [result for result in results if result]
    edits: dict[str, list[Any]] = {name: [] for result in done for name in result.edits or ()}
    for name, column in edits.items():
        for piece, result in zip(pieces, results):
            column.extend(((result and result.edits) or piece.given)[name])
    if is_filter:
        masks = (result.output if result else [False] * piece.rows for piece, result in zip(pieces, results))
        return Result([flag for mask in masks for flag in mask], edits=edits)
    output: dict[str, list[Any]] = {name: [] for result in done for name in result.output}
    dropped, first = list[bool](), 0
    for piece, result in zip(pieces, results):
        own = result.output if result else {}
        count = len(next(iter(own.values()))) if own else piece.rows
        for name, column in output.items():
            found = own[name] if name in own else piece.given.get(name) if count == piece.rows else None
            if name == row_index and name in own:
                found = [number + first for number in own[name]]
            column.extend([None] * count if found is None else found)
        dropped += [result is None] * count
        first += piece.rows
    if len(done) < len(results):
        output[DROPPED] = dropped
    return Result(output, None, bool(done) and all(result.is_row for result in done), edits)

"""Implements `per_row` for a stream: calls the function on the missing rows of batches, and splits its results."""

from __future__ import annotations

from collections.abc import Callable

from dscache.run.checks.per_row import false_statement
from dscache.run.context import Context
from dscache.store.format import ALONE, RowCheck
from dscache.stream import batches, values
from dscache.stream.calls import Call, Caller, Result


class RowCaller:
    """Gives the rows of batches their results, and checks once that the function treats each row on its own."""

    def __init__(self, context: Context, caller: Caller) -> None:
        self._context, self._caller, self._row_index = context, caller, context.step.options.row_index
        self._check = context.version.row_check()

    @property
    def facts(self) -> dict[str, bool]:
        """What a chunk must say about how its rows were computed."""
        return {ALONE: True} if self._check and self._check.alone else {}

    def make(self, missing: list[Call], made: list[Call], make: Callable[[list[Call]], None]) -> None:
        """Fill `made` with calls on the rows that some batches lack. `make` cuts it to those that it has made."""
        __tracebackhide__ = True
        owners: list[Call] = []
        for batch in missing:
            places = [place for place, part in enumerate(batch.parts) if not (part.record or part.result)]
            for group in filter(None, [[place] for place in places] if self.facts else [places]):
                made.append(call := batches.select(batch, group))
                call.parts = [batch.parts[place] for place in group]
                owners.append(batch)
        self._caller.digest_all(made)
        try:
            make(made)
        finally:
            for call, batch in zip(made, owners):
                batch.error = batch.error or call.error
                if call.result:
                    self._split(call, call.result)

    def _split(self, call: Call, result: Result) -> None:
        found = batches.by_row(result, call.rows, self._row_index)
        if found is None and call.rows == 1:
            raise false_statement("it did not return columns of one length")
        if found is None:
            self._note(RowCheck(alone=True))
            self._context.note("Rows give no output or several, so the function gets them one at a time.")
            return
        if self._check is None and call.rows > 1 and not self._passes_check(call, found):
            return
        for part, own in zip(call.parts, found):
            part.result, part.record = own, self._caller.dump(own) if part.digest else None

    def _passes_check(self, call: Call, together: list[Result]) -> bool:
        """Compare the smallest and the largest row of a batch with what they give alone, and raise if they differ.

        False if they give another number of outputs, so that pairing outputs with rows by position was wrong.
        """
        sizes, check = [len(repr(self._caller.visible(part))) for part in call.parts], RowCheck()
        for place in () if together[0].edits else {sizes.index(min(sizes)), sizes.index(max(sizes))}:
            alone, in_batch = self._alone(call, place), together[place].output
            if alone is None or values.are_close(alone, in_batch):
                continue
            if isinstance(alone, dict) and not self._row_index and {len(it) for it in alone.values()} != {1}:
                check = check._replace(alone=True)
            elif values.are_close(alone, self._alone(call, place)):
                raise false_statement(f"row {call.indices[place]} gives another result alone than in its batch")
            else:
                check = check._replace(samples=True)
        self._note(check)
        return not check.alone

    def _note(self, check: RowCheck) -> None:
        self._check = check
        self._context.version.mark_rows_checked(check)

    def _alone(self, call: Call, place: int) -> object:
        """The output of one row of a batch when the function gets only that row, or None if that fails."""
        self._caller.make([single := batches.select(call, [place])], is_watched=False)
        found = single.result and batches.by_row(single.result, 1, self._row_index)
        return found[0].output if found else None

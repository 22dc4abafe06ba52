"""Turning a burst of calls into the content of a chunk, or into the error that it ends in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from dscache.code.secrets import error_text
from dscache.engine import pack, shapes
from dscache.engine.calls import Burst
from dscache.engine.job import Desk
from dscache.engine.outputs import Group, grouped
from dscache.engine.plan import halves
from dscache.engine.signatures import call_digests, observed, short_id
from dscache.engine.slabs import Slab
from dscache.errors import BadType, BadValue, DscacheError
from dscache.observe.credit import Value, sample_texts, texts_in
from dscache.observe.reads import Read, path_of, read_file
from dscache.options import Options
from dscache.store.chunks import CALLS, SPLIT, Content
from dscache.tables import arrays, encode, hf, media


class Settler:
    def __init__(self, desk: Desk, options: Options, split_of: Callable[[Slab], str | None]) -> None:
        self._desk, self._options, self._split_of = desk, options, split_of
        self._modes: set[str] = set()
        self._refused: list[tuple[int, DscacheError]] = []

    def settle(self, burst: Burst) -> np.ndarray:
        """Hand the finished calls to the desk. Returns the halves of batches that failed and may be skipped."""
        slab, calls = burst.slab, np.asarray(burst.calls, np.int64)
        reads = self._credit(burst, calls)
        if len(calls):
            self._keep(burst, calls, reads)
        if self._refused:
            raise with_place(self._refused[0][1], self._place(slab, self._refused[0][0]))
        shapes.refuse_some_none(self._modes)
        failed = [call for call, error in burst.errors.items() if self._splits(slab, call, error, reads)]
        slab.release(chain(map(int, calls), burst.errors))
        burst.outputs.clear()  # The next burst starts while this one is still referred to.
        return halves(slab.spans[failed])

    def _place(self, slab: Slab, call: int) -> str:
        return self._desk.job.work.place(*slab.spans[call].tolist())

    def _splits(self, slab: Slab, call: int, error: BaseException, reads: dict[int, list[Read]]) -> bool:
        if not isinstance(error, Exception):
            raise error
        if self._options.on_error == "raise":
            missed = isinstance(error, KeyError) and error.args and error.args[0] not in slab.source.features
            asked = missed and error.args[0] in slab.asked.get(call, ())
            raise with_place(
                error, self._place(slab, call) + f", which has the columns {list(slab.source.features)}" * bool(asked)
            )
        if slab.lengths[call] == 1:
            self._desk.fail(int(slab.spans[call, 0]), error_text(error))
            return False
        table, signatures = self._calls(slab, np.array([call]), np.array([SPLIT]), reads)
        self._desk.add(Content(table, [], {"signatures": signatures, "variants": {}}, 0.0), 0)
        return True

    def _keep(self, burst: Burst, calls: np.ndarray, reads: dict[int, list[Read]]) -> None:
        """An output that cannot be stored must not take its neighbours with it."""
        kept: set[int] = set()
        try:
            for group in list(grouped(burst.slab, calls, burst.outputs, self._options)):
                for part, weights in _cut(group):
                    self._add(burst, part, weights, reads, burst.seconds * len(part.calls) / len(calls))
                    burst.weight += int(weights.sum())
                    kept.update(part.calls.tolist() if len(part.calls) < len(calls) else ())
        except (BadType, BadValue) as error:
            if len(calls) == 1:
                self._refused.append((int(calls[0]), error))
                return
            left = [place for place, call in enumerate(calls.tolist()) if call not in kept]
            for half in (left[: len(left) // 2], left[len(left) // 2 :]):
                if half and len(self._refused) < 32:
                    outputs = [burst.outputs[place] for place in half]
                    self._keep(replace(burst, outputs=outputs, seconds=burst.seconds / 2), calls[half], reads)

    def _add(
        self, burst: Burst, group: Group, weights: np.ndarray, reads: dict[int, list[Read]], seconds: float
    ) -> None:
        slab, options = burst.slab, self._options
        columns = group.shape.columns(slab.source.features, options.remove_columns)
        encode.refuse_other_columns(columns, options.features)
        for place in np.flatnonzero(group.counts != slab.lengths[group.calls])[:1]:
            shapes.refuse_uneven(columns, slab.lengths[group.calls[place]], group.counts[place])
        packer = pack.Packer(options.features, use_json=options.use_json)
        batches = packer.batches(group.shape, group.columns, weights)
        self._credit_returned(burst, group, reads)
        table, signatures = self._calls(slab, group.calls, group.counts, reads)
        content = Content(table, batches, {**packer.legend, "signatures": signatures}, seconds, packer.use_json)
        self._desk.add(content, int(slab.lengths[group.calls].sum()))
        self._modes.add(group.shape.mode)

    def _calls(
        self, slab: Slab, calls: np.ndarray, counts: np.ndarray, reads: dict[int, list[Read]]
    ) -> tuple[pa.RecordBatch, dict[str, object]]:
        digests, numbers = np.empty((2, len(calls)), np.uint64), np.empty(len(calls), np.int64)
        legend: dict[str, object] = {}
        for signature, places in observed(slab, calls):
            context = {"with_indices": self._options.with_indices, "split": self._split_of(slab)}
            digests[:, places] = call_digests(slab, signature, calls[places], **context)  # type: ignore[arg-type]
            numbers[places] = number = short_id(signature.to_json())
            legend[str(number)] = signature.to_json()
        own = pa.nulls(len(calls), pa.large_string())
        if reads:
            own = self._desk.own_reads([reads.get(call, ()) for call in calls.tolist()])
        columns = [*digests, slab.spans[calls, 0], slab.lengths[calls], counts, numbers, own]
        return pa.record_batch(columns, schema=CALLS), legend

    def _credit(self, burst: Burst, calls: np.ndarray) -> dict[int, list[Read]]:
        """The reads that belong to each call alone. The ledger keeps the others."""
        slab, ledger = burst.slab, self._desk.ledger
        with_media = [name for name in list(slab) if media.holds(slab.source.features[name])]
        if not (with_media or ledger.has_named or any(map(ledger.is_news, burst.reads.values()))):
            return {}
        credited = {}
        for call in sorted({*calls.tolist(), *burst.errors}):
            paths = [path for name in with_media if slab[name][1][call] for path in _paths(slab, name, call)]
            seen = {path_of(read): read for read in burst.reads.get(call, ()) if read.kind == "file"}
            own = [seen.get(path) or read_file(path) for path in map(media.resolved, paths)]
            others = (
                [read for read in burst.reads.get(call, ()) if read not in own] if own else burst.reads.get(call, [])
            )
            if others or ledger.has_named:
                own += ledger.credit(others, self._values(slab, call))
            credited[call] = own
        return {call: own for call, own in credited.items() if own}

    def _values(self, slab: Slab, call: int) -> list[Value]:
        read = [name for name, (_, readers) in list(slab.items()) if readers[call]]
        values = [(name, text) for name in read for text in _texts(slab.arrow(name, call))]
        positions = (
            range(slab.starts[call], slab.starts[call] + slab.lengths[call]) if self._options.with_indices else ()
        )
        return values + [("", str(position)) for position in positions]

    def _credit_returned(self, burst: Burst, group: Group, reads: dict[int, list[Read]]) -> None:
        ledger, bounds = self._desk.ledger, arrays.running(group.counts)
        wrote = any(read.kind == "written" for found in burst.reads.values() for read in found)
        for values in group.columns.values():
            if not isinstance(values, list):
                continue
            ledger.note_place(samples := sample_texts(values))
            if wrote or any(map(ledger.is_new_file, samples)):
                for call, start, stop in zip(group.calls.tolist(), bounds, bounds[1:]):
                    texts = (text for value in values[start:stop] for text in texts_in(value, numbers=False))
                    if made := ledger.returned(texts, burst.reads.get(call, ())):
                        reads.setdefault(call, []).extend(made)


def _cut(group: Group) -> Iterator[tuple[Group, np.ndarray]]:
    """Runs of calls whose outputs are small enough to convert together, with the weight of each output row."""
    bounds = arrays.running(group.counts)
    weights = pack.weights(group.columns, int(bounds[-1]))
    if weights.sum() <= arrays.SLAB_BYTES:
        yield group, weights
        return
    for cut in arrays.cuts(np.diff(arrays.running(weights)[bounds]), most=len(group.calls)):
        rows = slice(int(bounds[cut.start]), int(bounds[cut.stop]))
        columns = {name: values[rows] for name, values in group.columns.items()}
        yield Group(group.shape, group.calls[cut], group.counts[cut], columns), weights[rows]


def _paths(slab: Slab, name: str, call: int) -> list[str]:
    column = slab.arrow(name, call)
    found = (media.paths(chunk, slab.source.features[name]) for chunk in getattr(column, "chunks", [column]))
    return [path for paths in found for _, path in paths if not hf.is_remote_url(path)]


def _texts(array: pa.Array | pa.ChunkedArray, depth: int = 0) -> Iterator[str]:
    """The strings and ids in a column, which may name files."""
    for chunk in map(arrays.plain, getattr(array, "chunks", [array])):
        if pa.types.is_struct(chunk.type):
            yield from (text for field in chunk.flatten() for text in _texts(field, depth))
        elif arrays.is_list(chunk.type):
            yield from _texts(chunk.flatten(), depth + 1)
        elif arrays.is_text(chunk.type) or (pa.types.is_integer(chunk.type) and (not depth or len(chunk) < 64)):
            yield from (text for value in chunk.to_pylist() for text in texts_in(value))


def with_place(error: BaseException, place: str) -> BaseException:
    """The same error, now naming its row: in its message where that is plain text, and otherwise in a note."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} (at {place})",)
    with suppress(AttributeError):
        if place not in str(error):
            error.__notes__ = [*getattr(error, "__notes__", ()), f"dscache: raised at {place}"]  # type: ignore[attr-defined, unused-ignore]
        error.dscache_place = place  # type: ignore[attr-defined]
    return error

"""A map or a filter over the splits of a dataset, whose rows are numbered through from the first split on."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dscache import keys
from dscache.engine import awaiting, calls
from dscache.engine.assemble import Assembler
from dscache.engine.job import Desk
from dscache.engine.layout import Layout, build
from dscache.engine.plan import Calls, Done, Plan, plan_calls
from dscache.engine.settle import Settler
from dscache.engine.signatures import Signature, call_digests
from dscache.engine.slabs import Slab
from dscache.files import digest_json
from dscache.observe.credit import ReadCredit
from dscache.options import Options
from dscache.report import Failure
from dscache.store.cache import Version
from dscache.store.chunks import SPLIT, Chunk
from dscache.tables import arrays, hf
from dscache.tables.view import DatasetView

WINDOW = 1 << 18  # Calls are measured this many at a time.
HEAVY_ROW_BYTES = 16 << 10


@dataclass(frozen=True)
class Step:
    sources: list[DatasetView]
    function: Any
    options: Options
    is_filter: bool

    @cached_property
    def offsets(self) -> np.ndarray:
        return arrays.running([source.rows for source in self.sources])

    @property
    def rows(self) -> int:
        return sum(self._called_rows(source) for source in self.sources)

    @cached_property
    def identity(self) -> str:
        return digest_json([source.identity for source in self.sources])

    @property
    def arrangement(self) -> object:
        options = self.options
        formats = [source.format["_format_columns"] for source in self.sources]
        shaping = [options.drop_last_batch, options.try_original_type, int(options.writer_batch_size), options.use_json]
        return [options.remove_columns, formats, shaping, options.batched and options.on_error]

    @property
    def columns(self) -> list[str]:
        return sorted({name for source in self.sources for name in source.features})

    @property
    def fingerprints(self) -> list[str]:
        return [hf.fingerprint_of(source.dataset) for source in self.sources]

    @cached_property
    def _formats(self) -> dict[str | None, Any]:
        """One entry for all splits if they agree."""
        formats = {s.split: (s.format["_format_type"], s.format["_format_kwargs"]) for s in self.sources}
        first: object = next(iter(formats.values()), (None, {}))
        return {None: first} if all(found == first for found in formats.values()) else formats

    def describe(self) -> keys.Capture:
        """Options at their defaults stay out of the recipe, so that adding an option changes no key."""
        options, formats = self.options, self._formats
        parts = {name: getattr(options, name) for name in ("batched", "with_indices", "with_rank", "with_split")}
        parts = {name: True for name, value in parts.items() if value} | {
            "filter": self.is_filter,
            "batch_size": options.batched and (self._batch_size or "all rows"),
            "input_columns": options.input_columns and list(options.input_columns),
            "fn_kwargs": dict(options.fn_kwargs),
            "features": options.features and {name: hf.dump_feature(f) for name, f in options.features.items()},
            "format": formats if None not in formats else formats[None][0] and formats[None],
        }
        return describe(self.function, {name: value for name, value in parts.items() if value}, options)

    def ledger(self, capture: keys.Capture) -> ReadCredit:
        return ReadCredit(
            capture.reads,
            shares=not self.options.new_fingerprint,
            remembers=capture.has_caches or bool(self.options.ignore),
        )

    @property
    def _batch_size(self) -> int:
        """0 stands for a whole split."""
        return max(int(self.options.batch_size or 0), 0) if self.options.batched else 1

    def _called_rows(self, source: DatasetView) -> int:
        drops = self.options.batched and self.options.drop_last_batch and self._batch_size
        return source.rows - source.rows % self._batch_size if drops else source.rows

    def _spans(self) -> np.ndarray:
        spans = [np.zeros((0, 2), np.int64)]
        for source, offset in zip(self.sources, self.offsets):
            size, stop = self._batch_size or max(source.rows, 1), offset + self._called_rows(source)
            spans.append(np.arange(offset, stop, size)[:, None] + [0, size])
            spans[-1][-1:, 1] = stop
        return spans[1] if len(spans) == 2 else np.concatenate(spans)

    def _split_of(self, slab: Slab) -> str | None:
        return slab.source.split if self.options.with_split or None not in self._formats else None

    def _slabs(self, spans: np.ndarray, names: Collection[str] | None = None) -> Iterator[Slab]:
        edges, step = np.searchsorted(spans[:, 0], self.offsets), max(WINDOW // (self._batch_size or WINDOW), 1)
        for source, offset, low, high in zip(self.sources, self.offsets.tolist(), edges, edges[1:]):
            columns = [name for name in source.features if names is None or name in names]
            for start in range(low, high, step):
                yield from self._cut(source, columns, spans[start : min(start + step, high)], offset)

    def _cut(self, source: DatasetView, columns: list[str], spans: np.ndarray, offset: int) -> Iterator[Slab]:
        """Heavy columns, such as images, do not count: only the calls that read them pay for them."""
        lengths = spans[:, 1] - spans[:, 0]
        weights, heavy = np.zeros(len(spans), np.int64), set()
        for name in columns:
            sizes = source.weigh(name, spans - offset)
            if sizes.sum() > HEAVY_ROW_BYTES * lengths.sum() or sizes.max() > arrays.JOIN_BYTES:
                heavy.add(name)
            else:
                weights += sizes
        for cut in arrays.cuts(weights, most=max(arrays.SLAB_ROWS // int(lengths.max()), 1)):
            yield Slab(source, spans[cut], offset, heavy, batched=self.options.batched, for_filter=self.is_filter)

    def plan(self, chunks: list[Chunk]) -> Plan:
        chunks = [chunk for chunk in chunks if chunk.use_json in (None, self.options.use_json)]
        signatures = {int(number): data for chunk in chunks for number, data in chunk.legend["signatures"].items()}

        def digest(number: int, spans: np.ndarray) -> np.ndarray:
            signature, digests, start = Signature.from_json(signatures[number]), np.zeros((2, len(spans)), np.uint64), 0
            for slab in self._slabs(spans, signature.read):
                count = len(slab.spans)
                if signature.fits(slab.source):
                    context: dict[str, Any] = {"with_indices": self.options.with_indices, "split": self._split_of(slab)}
                    digests[:, start : start + count] = call_digests(slab, signature, np.arange(count), **context)
                start += count
            return digests

        return plan_calls(Calls(chunks), self._spans(), digest, self.options.on_error == "skip")

    def perform(self, spans: np.ndarray, desk: Desk) -> None:
        settler = Settler(desk, self.options, self._split_of)
        run: Any = awaiting.bursts if calls.is_async(self.function) else calls.bursts
        with closing(run(self.function, self.options, self._slabs(spans), desk)) as bursts:
            for burst in bursts:
                if burst and len(halves := settler.settle(burst)):
                    self.perform(halves[np.argsort(halves[:, 0])], desk)
                desk.tick()

    def adopt(self, plan: Plan, chunks: list[Chunk]) -> Plan:
        fresh = Calls(chunks)
        whole = fresh.outputs != SPLIT
        places = slice(None) if whole.all() else whole
        starts = fresh["start"][places]
        return plan.adding(fresh, fresh.done(places, starts, starts + fresh["length"][places]))

    def count(self, done: Done) -> int:
        return int((done["stop"] - done["start"]).sum())

    def failure(self, position: int, error: str) -> Failure:
        index = int(np.searchsorted(self.offsets, position, side="right")) - 1
        return Failure(position - int(self.offsets[index]), error, self.sources[index].split)

    def place(self, start: int, stop: int) -> str:
        first, last = self.failure(start, ""), self.failure(stop - 1, "")
        end = f" to row {last.row}" if stop - start > 1 else ""
        return f"row {first.row}{end}" + (f" of {last.split}" if last.split else "")

    def assemble(self, plan: Plan, version: Version) -> Layout:
        layout, edges = Layout(), np.searchsorted(plan.done["start"], self.offsets)
        for source, offset, low, high in zip(self.sources, self.offsets.tolist(), edges, edges[1:]):
            assembler = Assembler(layout, version, self.options, source)
            arrange = assembler.filtered if self.is_filter else assembler.mapped
            layout.tables.append(
                arrange(plan.chunks, plan.done[low:high], offset) if self._called_rows(source) else None
            )
        if self.options.batched and (plan.done["stop"] - plan.done["start"] < self._whole_lengths(plan.done)).any():
            layout.notes.append("A batch that failed was halved, so some rows were computed in smaller batches.")
        return layout

    def _whole_lengths(self, done: Done) -> np.ndarray:
        spans = self._spans()
        return np.asarray(np.diff(spans)[np.searchsorted(spans[:, 0], done["start"], side="right") - 1, 0])

    def load(self, layout: Layout) -> list[Any]:
        results = []
        for source, table in zip(self.sources, layout.tables):
            dataset, removed = source.dataset, list(self.options.remove_columns)
            if table:
                results.append(hf.carry_over(dataset, build(layout, table, source)))
            else:
                results.append(dataset.remove_columns(removed) if removed and not source.rows else dataset)
        return results


def describe(function: Any, parts: dict[str, Any], options: Options) -> keys.Capture:
    controls = {name: getattr(options, name) for name in ("ignore", "depends_on", "hash_funcs", "new_fingerprint")}
    return keys.describe(function, parts, **controls)

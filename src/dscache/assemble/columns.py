"""Joining outputs to the input's other columns, without a copy wherever the order of rows allows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from dscache.assemble.gather import Gathered, Outputs
from dscache.errors import BadValue
from dscache.execute import refusals
from dscache.execute.outputs import KEEP
from dscache.files import digest_json
from dscache.options import Options
from dscache.plan import Done
from dscache.store import results
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import KEPT, Extent, SplitLayout
from dscache.store.results import File, Layout
from dscache.tables import arrays, digests, encode, hf, media, widen
from dscache.tables.view import DatasetView

SHARE_BYTES, SHARE_ROW_BYTES = 16 << 20, 512  # Columns beyond both are worth an indices mapping, which reads slowly.
MOST_EXTENTS, EXTENT_BYTES = 256, 1 << 20  # More extents than this must be at least that large on average.
NO_RESULT = (
    "The function returned None, so the result is the input. A hit does not repeat its side effects: for those, use "
    '--refresh (mode="refresh").'
)


class Assembler:
    """Lays out one split."""

    def __init__(self, layout: Layout, version: Version, options: Options, view: DatasetView | None) -> None:
        self._layout, self._version, self._options, self._view = layout, version, options, view
        self._inputs = view.features if view else {}
        self._features: dict[str, hf.Feature] = {}
        self._columns: dict[str, list[Extent]] = {}

    def mapped(self, chunks: list[Chunk], done: Done, offset: int = 0) -> SplitLayout | None:
        outputs, options = Outputs(chunks, done), self._options
        modes = {shape.mode for shape in outputs.shapes}
        refusals.refuse_some_none(modes)
        if modes == {"none"}:
            self._layout.notes[:] = [NO_RESULT]
            return None
        if not len(outputs):
            left = {name: kind for name, kind in self._inputs.items() if name not in options.remove_columns}
            return self._empty(options.features or (self._inputs if len(done) else left))
        if options.batched and len(outputs.shapes) > 1:
            done, outputs = self._without_empty_batches(chunks, done, outputs)
        variants = outputs.variants(self._inputs, options.remove_columns)
        encode.refuse_other_columns(variants, options.features)
        rows = self._input_rows(outputs, done, offset) if any(KEPT in found for found in variants.values()) else None
        passed = [name for name, found in variants.items() if set(found) == {KEPT} and self._keeps_feature(name)]
        frame, indices = self._frame(passed, rows, by_index=False)
        self._pass(passed, rows, frame, indices)
        early = int(done["outputs"][done["outputs"] > 0][0]) if options.batched else options.writer_batch_size
        for name in [name for name in options.features or variants if name not in passed]:
            kept = self._input(name, rows) if KEPT in variants.get(name, ()) else None
            column = outputs.gather(variants.get(name, [None] * len(outputs.shapes)), kept).without_gaps()
            if name == options.row_index and options.batched and self._view:
                column = self._row_index(done, offset, column.widest(early, use_json=False))
            self._produce(name, column, self._candidates(name, column, early, "table" in modes), frame)
        return self._split(list(options.features or variants), indices, frame)

    def _without_empty_batches(self, chunks: list[Chunk], done: Done, outputs: Outputs) -> tuple[Done, Outputs]:
        """A batch that came back as `{}`, with no column passed on, has no rows."""
        has_columns = outputs.has_columns(self._inputs, self._options.remove_columns)
        if has_columns.all() or not has_columns.any():
            return done, outputs
        done = done[done["outputs"] > 0]
        done = done[has_columns[arrays.running(done["outputs"])[:-1]]]
        return done, Outputs(chunks, done)

    def _row_index(self, done: Done, offset: int, feature: hf.Feature) -> Gathered:
        """Each row's place in the batch that `Dataset.map` would have put it in today."""
        rows, size = np.repeat(done["start"] - offset, done["outputs"]), self._options.batch_size
        places = pa.array(rows % size if size and size > 0 else rows)
        return Gathered.of_values(places.cast(hf.arrow_type(feature)), feature)

    def filtered(self, chunks: list[Chunk], done: Done, offset: int) -> SplitLayout:
        assert self._view is not None
        outputs, rows = Outputs(chunks, done), np.zeros(0, np.int64)
        if len(outputs):
            column = outputs.gather(outputs.variants((), ())[KEEP], None)
            mask = np.concatenate([piece.to_numpy(zero_copy_only=False) for piece in column.origins[0].column.chunks])
            rows = self._input_rows(outputs, done, offset)[mask[column.positions]]
        if not len(rows):
            return self._empty(self._inputs)
        frame, indices = self._frame(list(self._inputs), rows, by_index=True)
        self._pass(list(self._inputs), rows, frame, indices)
        return self._split(list(self._inputs), indices, frame)

    def _input_rows(self, outputs: Outputs, done: Done, offset: int) -> np.ndarray:
        """The row of the underlying table for each output row."""
        assert self._view is not None
        counts, lengths = done["outputs"].astype(np.int64), done["stop"] - done["start"]
        firsts = arrays.running(counts)
        for call in np.flatnonzero((counts != lengths) & (counts > 0)):
            columns = outputs.shapes[outputs.codes[firsts[call]]].columns(self._inputs, self._options.remove_columns)
            refusals.refuse_uneven(columns, lengths[call], counts[call])
        return self._view.underlying(np.minimum(arrays.ranges(done["start"] - offset, counts), self._view.rows - 1))

    def _input(self, name: str, rows: np.ndarray | None) -> Gathered:
        assert self._view is not None and rows is not None
        return Gathered.of_input(self._view, name, rows)

    def _keeps_feature(self, name: str) -> bool:
        wanted = (self._options.features or self._inputs)[name]
        same_storage = media.is_media(wanted) and hf.arrow_type(wanted) == hf.arrow_type(self._inputs[name])
        return bool(wanted == self._inputs[name] or same_storage)

    def _frame(
        self, passed: list[str], rows: np.ndarray | None, *, by_index: bool
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """To share the input's files under a shuffle or a filter, new columns must follow the order of those files.

        Returns the result's row for each row of that table (or -1), and the mapping back. A row that is used several
        times needs as many copies of the table, which cost nothing.
        """
        shared = [name for name in passed if self._view and name in self._view.segments]
        if self._view is None or rows is None or not shared or self._is_whole(rows):
            return None, None
        total = self._view.dataset.data.num_rows
        if by_index and len(shared) == len(passed):
            return None, rows
        weight = sum(int(self._input(name, rows).sizes().sum()) for name in shared)
        if not by_index and (weight < SHARE_BYTES or weight < SHARE_ROW_BYTES * len(rows)):
            return None, None
        copy = digests.occurrences(rows)
        if weight < 16 * total * (copy.max() + 1):
            return None, None
        indices, frame = copy * total + rows, np.full(total * (copy.max() + 1), -1)
        frame[indices] = np.arange(len(rows))
        return frame, indices

    def _is_whole(self, rows: np.ndarray) -> bool:
        return self._view is not None and len(rows) == self._view.dataset.data.num_rows and arrays.is_run(rows)

    def _pass(
        self, names: list[str], rows: np.ndarray | None, frame: np.ndarray | None, indices: np.ndarray | None
    ) -> None:
        if self._view is None or rows is None:
            return
        shared = self._view.segments if indices is not None or self._is_whole(rows) else {}
        self._features.update({name: (self._options.features or self._inputs)[name] for name in names})
        self._columns.update({name: [] for name in names if name in shared})
        if loose := {name: self._input(name, rows) for name in names if name not in shared}:
            self._write(loose if frame is None else {name: column.reordered(frame) for name, column in loose.items()})

    def _candidates(self, name: str, column: Gathered, early: int, from_table: bool) -> Iterator[hf.Feature]:
        """An overwritten column keeps its feature if the values fit."""
        options = self._options
        if options.features:
            yield options.features[name]
            return
        if name in self._inputs:
            same_type = all(origin.column.type == hf.arrow_type(self._inputs[name]) for origin in column.origins)
            if same_type or (not from_table and (options.try_original_type or not options.batched)):
                yield self._inputs[name]
        widest = column.widest(early, use_json=options.use_json)
        if not from_table and (options.try_original_type or not options.batched):
            yield from widen.reshaped(widest, self._inputs.get(name))
        yield widest
        if options.use_json:
            yield hf.Json()

    def _produce(self, name: str, column: Gathered, candidates: Iterator[hf.Feature], frame: np.ndarray | None) -> None:
        column = column if frame is None else column.reordered(frame)
        problem: Exception | None = None
        try:
            for feature in candidates:
                self._features[name] = feature
                try:
                    if not self._point_at(name, column):
                        self._write({name: column})
                    return
                except widen.Misfit as error:
                    problem = problem or error
        except encode.ERRORS as error:
            problem = error
        raise BadValue(
            f"The column {name!r} has no one type: {problem}. Return values of one type, or pass features= that fit."
        )

    def _point_at(self, name: str, column: Gathered) -> bool:
        """Use the chunks as they are, if they hold the column in few enough extents."""
        origin = column.origins[0] if len(column.origins) == 1 else None
        if not origin or not origin.chunks or origin.feature != self._features[name] or column.which.min() < 0:
            return False
        starts, positions = arrays.running([chunk.rows for chunk in origin.chunks]), column.positions
        breaks = np.diff(positions) != 1
        if len(starts) > 2:
            breaks |= np.isin(positions[1:], starts, kind="table")
        edges = np.r_[0, np.flatnonzero(breaks) + 1, len(positions)]
        if len(edges) > MOST_EXTENTS and sum(chunk.size for chunk in origin.chunks) < EXTENT_BYTES * len(edges):
            return False
        self._columns[name] = []
        for first, stop in zip(edges.tolist(), edges[1:].tolist()):
            holder = int(np.searchsorted(starts, positions[first], side="right")) - 1
            chunk, offset = origin.chunks[holder], int(positions[first] - starts[holder])
            number = self._layout.add(File(chunk.path, chunk.size, chunk.checksum))
            self._columns[name].append(Extent(number, origin.variant, offset, stop - first))
        return True

    def _write(self, columns: dict[str, Gathered]) -> None:
        weights = sum(column.sizes() for column in columns.values())
        assert isinstance(weights, np.ndarray)
        features, forced = {name: self._features[name] for name in columns}, bool(self._options.features)
        schema = pa.schema({name: hf.arrow_type(feature) for name, feature in features.items()})
        taken = (
            [columns[name].take(cut, features[name], forced=forced) for name in columns] for cut in arrays.cuts(weights)
        )
        number = self._file(schema, (pa.record_batch(arrays_, schema=schema) for arrays_ in taken))
        self._columns.update({name: [Extent(number, name, 0, len(weights))] for name in columns})

    def _empty(self, features: dict[str, hf.Feature]) -> SplitLayout:
        self._features = dict(features)
        schema = pa.schema({name: hf.arrow_type(feature) for name, feature in features.items()})
        number = self._file(schema, [pa.record_batch([pa.nulls(0, field.type) for field in schema], schema=schema)])
        self._columns = {name: [Extent(number, name, 0, 0)] for name in features}
        return self._split(list(features), None, None)

    def _file(self, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> int:
        return self._layout.add(results.write_columns(self._version, schema, batches))

    def _split(self, names: list[str], indices: np.ndarray | None, frame: np.ndarray | None) -> SplitLayout:
        view, mapping = self._view, None
        if indices is not None:
            batch = pa.record_batch({"indices": indices.astype(np.uint64)})
            mapping = self._file(batch.schema, [batch])
        features = {name: hf.dump_feature(self._features[name]) for name in names}
        columns = {name: self._columns[name] for name in names}
        checksums = [file.checksum for file in self._layout.files]
        held = [self._version.key, view and [view.identity, view.format["_format_columns"]], features, columns]
        copies = len(frame) // view.dataset.data.num_rows if view and frame is not None else 1
        return SplitLayout(features, columns, digest_json([held, checksums, mapping])[:24], mapping, copies)

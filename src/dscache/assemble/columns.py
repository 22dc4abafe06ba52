"""Lays out a result: joins each split's outputs to the input's other columns, without a copy wherever possible."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from dscache.assemble import sharing
from dscache.assemble.column_writer import ColumnWriter, FileExtent
from dscache.assemble.features import candidate_features, widest_feature, with_input_features
from dscache.assemble.gather import Gathered, OutputColumn, ResultColumn, RowNumbers, ValueSource
from dscache.assemble.output_rows import OutputRows, Window
from dscache.errors import BadValue
from dscache.execute.outputs import KEEP, refuse_some_none, refuse_uneven
from dscache.fs.files import digest_json
from dscache.options import Options
from dscache.plan import Plan
from dscache.step import MapStep, Step
from dscache.store.cache import Version
from dscache.store.format import KEPT, Extent, SplitLayout
from dscache.store.results import File, Layout, Result
from dscache.tables import arrays, encode, hf, media, spool, widen
from dscache.tables.column import Column
from dscache.tables.view import DatasetView

HALVED = "A batch that failed was halved, so some rows were computed in smaller batches."
NO_RESULT = (
    "The function returned None, so the result is the input. A hit does not repeat its side effects: for those, use "
    '--refresh (mode="refresh").'
)


def assemble(step: Step, plan: Plan, version: Version) -> Result:
    """Work out where each column of a finished plan's result lies. Any copies are written to `version`."""
    layout = Layout()
    if isinstance(step, MapStep):
        _lay_out_splits(step, plan, version, layout)
    else:
        layout.splits.append(Assembler(layout, version, step.options, None).mapped(OutputRows(plan.chunks, plan.done)))
    return Result(layout, plan.rows, plan.seconds)


def _lay_out_splits(step: MapStep, plan: Plan, version: Version, layout: Layout) -> None:
    source = step.source
    edges = [arrays.count_below(plan.done["start"], offset) for offset in source.offsets.tolist()]
    for view, offset, low, high in zip(source.views, source.offsets.tolist(), edges, edges[1:]):
        assembler = Assembler(layout, version, step.options, view, offset, may_share=not step.stands_alone(view))
        arrange = assembler.filtered if step.is_filter else assembler.mapped
        layout.splits.append(arrange(OutputRows(plan.chunks, plan.done[low:high])) if view.rows else None)
    if step.stores_batches and _has_halves(step, plan):
        layout.notes.append(HALVED)


def _has_halves(step: MapStep, plan: Plan) -> bool:
    for done in spool.windows(plan.done):
        starts, stops, sizes = step.calls.runs_at(done["start"]).T
        is_last_batch = (done["stop"] == stops) & ((done["stop"] - done["size"] - starts) % sizes == 0)
        is_one_call = done["stop"] - done["start"] == done["size"]
        if ((done["size"] < sizes) & ~(is_last_batch & is_one_call)).any():
            return True
    return False


class Assembler:
    """Lays out one split, whose first row has the position `offset`. A generator's split has no input `view`."""

    def __init__(
        self,
        layout: Layout,
        version: Version,
        options: Options,
        view: DatasetView | None,
        offset: int = 0,
        *,
        may_share: bool = True,
    ) -> None:
        self._layout, self._version, self._options, self._view, self._offset = layout, version, options, view, offset
        self._writer = ColumnWriter(version, bool(options.features))
        self._may_share = may_share
        self._inputs = view.features if view else {}
        self._features: dict[str, hf.Feature] = {}
        self._columns: dict[str, list[FileExtent]] = {}
        self._mapping: sharing.IndicesMapping | None = None

    def mapped(self, outputs: OutputRows) -> SplitLayout | None:
        """Lay out a map's or a generator's result. None if the function returned None, leaving the input as is."""
        options = self._options
        modes = {shape.mode for shape in outputs.shapes.values()}
        refuse_some_none(modes)
        if modes == {"none"}:
            self._layout.notes[:] = [NO_RESULT]
            return None
        if not len(outputs):
            left = {name: kind for name, kind in self._inputs.items() if name not in options.remove_columns}
            return self._empty(options.features or (self._inputs if len(outputs.done) else left))
        outputs = self._without_empty_batches(outputs) if options.batched else outputs
        variants = outputs.variants(self._inputs, options.remove_columns)
        encode.refuse_other_columns(variants, options.features)
        if any(KEPT in found for found in variants.values()):
            outputs = outputs.traced()
            for shape, rows_in, rows_out in outputs.uneven_calls():
                refuse_uneven(shape.columns(self._inputs, options.remove_columns), rows_in, rows_out)
        passed = [name for name, found in variants.items() if set(found) == {KEPT} and self._keeps_feature(name)]
        self._pass(passed, lambda: map(self._input_rows, outputs.windows()), is_whole=self._is_all_input(outputs))
        early = outputs.first_batch() if options.batched else options.writer_batch_size
        for name in [name for name in options.features or variants if name not in self._columns]:
            values = self._values(name, outputs, variants.get(name, [None] * len(outputs.shapes)), early)
            candidates = self._candidates(name, values, early, from_table="table" in modes)
            if self._view and not options.features:
                candidates = with_input_features(candidates, name, values, self._view, outputs.chunks)
            self._produce(name, values, outputs, candidates)
        return self._split(list(options.features or variants))

    def filtered(self, outputs: OutputRows) -> SplitLayout:
        rows = partial(self._rows_kept, outputs.traced())
        if not len(outputs) or next(rows(), None) is None:
            return self._empty(self._inputs)
        self._pass(list(self._inputs), rows, is_filter=True)
        return self._split(list(self._inputs))

    def _rows_kept(self, outputs: OutputRows) -> Iterator[np.ndarray]:
        (variant,) = set(outputs.variants((), ())[KEEP])
        for window in outputs.windows():
            answers = outputs.take(str(variant), window).to_numpy(zero_copy_only=False)
            if len(rows := self._input_rows(window).compress(answers)):
                yield rows

    def _without_empty_batches(self, outputs: OutputRows) -> OutputRows:
        """Drop the batches that came back as `{}` with no input column passed on, since those have no rows."""
        shapes, removed = outputs.shapes, self._options.remove_columns
        empty = [number for number, shape in shapes.items() if not shape.columns(self._inputs, removed)]
        return outputs.without_shapes(empty) if 0 < len(empty) < len(shapes) else outputs

    def _input_rows(self, window: Window) -> np.ndarray:
        """The row of the underlying table for each output row."""
        assert self._view is not None
        return self._view.underlying(window.positions() - self._offset)

    def _is_all_input(self, outputs: OutputRows) -> bool:
        """Whether each row of the input's table is known, without a pass over it, to have given one output row."""
        if self._view is None or self._view.is_mapped or len(outputs) != self._view.rows:
            return False
        return all(done["is_even"].all() for done in spool.windows(outputs.done))

    def _keeps_feature(self, name: str) -> bool:
        wanted = (self._options.features or self._inputs)[name]
        same_storage = media.is_media(wanted) and hf.arrow_type(wanted) == hf.arrow_type(self._inputs[name])
        return bool(wanted == self._inputs[name] or same_storage)

    def _pass(self, names: list[str], rows: RowNumbers, *, is_whole: bool = False, is_filter: bool = False) -> None:
        """Lay out the input columns that come through unchanged, sharing the input's files where possible."""
        if (view := self._view) is None or not names:
            return
        shared = [name for name in names if self._may_share and name in view.segments]
        if shared and not is_whole and not sharing.is_whole(view, rows):
            if is_filter and len(shared) == len(names):
                self._mapping = sharing.IndicesMapping(rows, view.dataset.data.num_rows)
            else:
                self._mapping = sharing.mapping_if_worth_it(
                    view, shared, rows, self._version.folder, is_filter=is_filter
                )
            shared = shared if self._mapping else []
        self._features.update({name: (self._options.features or self._inputs)[name] for name in names})
        self._columns.update({name: [] for name in shared})
        if loose := {name: self._features[name] for name in names if name not in self._columns}:
            self._columns.update(self._writer.write(loose, self._copies(view, list(loose), rows)))

    def _copies(self, view: DatasetView, names: list[str], rows: RowNumbers) -> Iterator[list[Gathered]]:
        sources = [ValueSource.of_input(view, name) for name in names]
        for part in self._as_stored(ResultColumn.of_rows(sources[0], rows)).parts():
            first = part.gather()
            yield [Gathered([source], first.which, first.positions) for source in sources]

    def _as_stored(self, values: ResultColumn) -> ResultColumn:
        return self._mapping.in_table_order(values, self._version.folder) if self._mapping else values

    def _values(self, name: str, outputs: OutputRows, variants: list[str | None], early: int) -> ResultColumn:
        kept = ValueSource.of_input(self._view, name) if self._view and KEPT in variants else None
        values = OutputColumn(outputs, variants, kept, self._input_rows).values()
        if name == self._options.row_index and self._options.batched and self._view and kept is None:
            return self._row_index(outputs.traced(), widest_feature(values, early, use_json=False))
        return values

    def _row_index(self, outputs: OutputRows, feature: hf.Feature) -> ResultColumn:
        """Build the `row_index` column: each row's place in the batch that `Dataset.map` would put it in."""
        assert self._view is not None
        size = min(max(self._options.batch_size or 0, 0) or self._view.rows, self._view.rows)
        places = pa.array(np.arange(size)).cast(hf.arrow_type(feature))
        source = ValueSource(Column.of([places], places.type), feature)
        return ResultColumn.of_rows(
            source, lambda: ((some.positions() - self._offset) % size for some in outputs.windows())
        )

    def _candidates(self, name: str, values: ResultColumn, early: int, *, from_table: bool) -> Iterator[hf.Feature]:
        if self._options.features:
            return iter([self._options.features[name]])
        return candidate_features(values, self._inputs.get(name), self._options, early, from_table=from_table)

    def _produce(self, name: str, values: ResultColumn, outputs: OutputRows, candidates: Iterator[hf.Feature]) -> None:
        values = self._as_stored(values)
        problem: Exception | None = None
        try:
            for feature in candidates:
                try:
                    self._columns[name] = self._writer.place(name, values, feature, outputs)
                    self._features[name] = feature
                    return
                except widen.Misfit as error:
                    problem = problem or error
        except encode.ERRORS as error:
            problem = error
        raise BadValue(
            f"The column {name!r} has no one type: {problem}. Return values of one type, or pass features= that fit."
        )

    def _empty(self, features: dict[str, hf.Feature]) -> SplitLayout:
        self._features, self._columns = dict(features), self._writer.write_empty(features)
        return self._split(list(features))

    def _split(self, names: list[str]) -> SplitLayout:
        view, mapping = self._view, self._mapping
        numbers = {file: number for number, file in enumerate(self._layout.files)}

        def number_of(file: File) -> int:
            return numbers.setdefault(file, len(numbers))

        stored = self._writer.join_tiny(self._columns)
        extents = {name: [Extent(number_of(one.file), *one[1:]) for one in found] for name, found in stored.items()}
        indices = number_of(self._writer.write_indices(mapping.indices())) if mapping else None
        self._layout.files[:] = numbers
        features = {name: hf.dump_feature(self._features[name]) for name in names}
        columns = {name: extents[name] for name in names}
        held = [self._version.key, view and [view.identity, view.format["_format_columns"]], features, columns]
        fingerprint = digest_json([held, [file.checksum for file in numbers], indices])[:24]
        return SplitLayout(features, columns, fingerprint, indices, mapping.copies if mapping else 1)

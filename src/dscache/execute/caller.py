"""Sets the kernel or a worker up to make a step's calls, and runs them: rows or batches, or a generator's parts."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from dscache import scope
from dscache.display.secrets import error_text
from dscache.errors import BadType, mark_as_functions, with_place
from dscache.execute import decoding
from dscache.execute.call import Finished, SyncRunner, is_async, known_input_columns
from dscache.execute.call_async import AsyncRunner
from dscache.execute.chunker import Chunker
from dscache.execute.encoder import Encoder
from dscache.execute.job import Job, Receipt
from dscache.execute.outputs import SET
from dscache.execute.per_row import Batcher
from dscache.execute.read_ahead import ReadAhead
from dscache.execute.state_check import StateCheck
from dscache.execute.variants import VariantBuilder
from dscache.keys import Capture
from dscache.observe.attribution import ReadAttribution, sample_texts, texts_in
from dscache.observe.created import wrote_any
from dscache.observe.hooks import observe, watching
from dscache.observe.reads import Read
from dscache.step import GeneratorStep, MapStep, Step
from dscache.store.chunks import Content
from dscache.store.format import OutputKey, Shape, buffer_call
from dscache.tables import digests
from dscache.tables.buffers import Buffer, conformed, fill

Perform = Callable[[np.ndarray], None]


def new_attribution(step: Step, capture: Capture) -> ReadAttribution:
    """Make the record of which reads belong to which of a step's calls."""
    return ReadAttribution(
        capture.reads,
        shares=not step.options.new_fingerprint,  # That stands for the function, and for files that no row names.
        remembers=capture.has_caches or bool(step.options.ignore),  # What is ignored may be a memo.
        by_folder=step.unit == "part",
    )


@contextmanager
def performing(
    job: Job,
    attribution: ReadAttribution,
    state_check: StateCheck,
    rank: int | None,
    receive: Callable[[Receipt], None],
    wanted: Callable[[], bool] = lambda: True,
) -> Iterator[Perform]:
    """Yield a function that makes calls. Finished calls are committed when the block ends, even in an error."""
    step, chunker = job.step, Chunker(job.writer, attribution, state_check, job.pause, receive)
    with (
        scope.in_step(),
        chunker.collecting(wanted),
        decoding.counting_name_accesses(),
        watching(step.function, step.keywords),
    ):
        if isinstance(step, GeneratorStep):
            yield lambda calls: _generate(step, calls, chunker)
        else:
            assert isinstance(step, MapStep)
            with ReadAhead(step) as ahead:
                yield _MapCaller(step, chunker, rank, ahead).perform


def _generate(step: GeneratorStep, calls: np.ndarray, chunker: Chunker) -> None:
    for part in calls[:, 0].tolist():
        _PartRunner(step, part, chunker).run()


class _MapCaller:
    def __init__(self, step: MapStep, chunker: Chunker, rank: int | None, ahead: ReadAhead) -> None:
        self._step, self._encoder, self._ahead = step, Encoder(step, chunker), ahead
        self._batcher = Batcher(step, may_sort=not chunker.state_check.names) if step.per_row else None
        runner = AsyncRunner if is_async(step.function) else SyncRunner
        self._runner = runner(step, chunker, self._encode, rank, self._encoder.halves)

    def perform(self, calls: np.ndarray) -> None:
        step = self._step
        if self._batcher:
            blocks = self._batcher.blocks(calls)
        else:
            blocks = step.source.blocks(calls, batched=step.options.batched, names=known_input_columns(step))
        self._runner.run(blocks, self._ahead)

    def _encode(self, finished: Finished) -> int:
        if self._batcher and len(calls := finished.calls):
            rows = int(finished.inputs.block.lengths[calls].sum())
            self._batcher.ran(rows, finished.seconds, finished.inputs.read_by(int(calls[0])))
        return self._encoder.encode(finished)


class _PartRunner:
    """Runs one part of a generator, and stores its rows a buffer at a time. Only a part that ended is reused."""

    def __init__(self, step: GeneratorStep, part: int, chunker: Chunker) -> None:
        self._step, self._part, self._chunker = step, part, chunker
        self._id = uuid.uuid4().int >> 66  # Random, and small enough for a signed 64-bit column.
        self._buffers = self._rows = 0
        self._reads: dict[Read, None] = {}
        self._made: list[str] = []

    def run(self) -> None:
        rows = self._generate()
        while True:
            try:
                buffer, seconds = self._next(rows)
            except Exception as error:
                self._fail(error)
                break
            self._add(buffer, seconds)
            if not len(buffer.weights):
                break
            self._chunker.between_calls()
        self._chunker.between_calls()

    def _generate(self) -> Iterator[Any]:
        source, features = self._step.source, self._step.options.features
        rows = self._step.function(**{**source.kwargs, **source.part(self._part)})
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping):
            raise BadType(f"The generator returned {type(rows).__name__}. It must yield rows, as a plain `def`.")
        for row in rows:
            row = conformed(row, features) if features else row
            self._rows += 1
            yield row

    def _next(self, rows: Iterator[Any]) -> tuple[Buffer, float]:
        started = time.perf_counter()
        with observe(self._step.options.ignore) as reads:
            try:
                with self._chunker.calling():
                    return fill(rows, self._rows), time.perf_counter() - started
            finally:
                self._reads.update(dict.fromkeys(reads))

    def _fail(self, error: Exception) -> None:
        self._own_reads()
        source = self._step.source
        if self._step.options.on_error == "raise":
            part = f" of part {self._part}" if len(source.digests) > 1 else ""
            mark_as_functions(error)
            raise with_place(error, f"row {self._rows}{part}")
        path = next(filter(os.path.isfile, texts_in(source.part(self._part), numbers=False)), None)
        self._chunker.fail(self._step.failure(self._part, error_text(error), path))

    def _own_reads(self) -> list[Read]:
        attribution, part = self._chunker.attribution, self._step.source.part(self._part)
        values = [(name, text) for name, value in part.items() for text in texts_in(value)]
        created = [file.read for file in self._chunker.created.of_call(self._reads, values)]
        if not attribution.shares:
            return created
        return attribution.attribute(self._reads, values) + attribution.returned(self._made, self._reads) + created

    def _add(self, buffer: Buffer, seconds: float) -> None:
        """Hand a buffer of rows to the chunker. The last is empty, and carries the part's reads."""
        options, chunker, rows = self._step.options, self._chunker, len(buffer.weights)
        if wrote_any(self._reads):
            self._made += [text for text in texts_in(buffer.columns, numbers=False) if os.path.exists(text)]
        for values in buffer.columns.values():
            chunker.attribution.note_place(sample_texts(values))
        builder = VariantBuilder(options.features, use_json=options.use_json)
        shape = Shape("replace", tuple(OutputKey(name, SET, True) for name in buffer.columns))
        batches = builder.batches(shape, buffer.columns, buffer.weights)
        self._buffers += 1
        digest = digests.seeded(self._step.source.digests[self._part], 1)
        call = buffer_call(
            digest, self._id, self._buffers, rows, chunker.own_reads([[] if rows else self._own_reads()])
        )
        chunker.add(Content(call, batches, builder.legend, seconds, builder.use_json), rows)

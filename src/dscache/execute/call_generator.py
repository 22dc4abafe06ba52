"""Running one part of a generator. Its rows are stored a buffer at a time, and count only once the last is there."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from dscache.code.secrets import error_text
from dscache.errors import BadType
from dscache.execute.chunker import Chunker
from dscache.execute.outputs import SET
from dscache.execute.pack import Packer
from dscache.execute.refusals import with_place
from dscache.observe.attribution import sample_texts, texts_in
from dscache.observe.created import wrote_any
from dscache.observe.hooks import observe
from dscache.observe.reads import Read
from dscache.step import GeneratorStep
from dscache.store.chunks import Content
from dscache.store.format import OutputKey, Shape, buffer_call
from dscache.tables import digests
from dscache.tables.buffers import Buffer, conformed, fill


class Attempt:
    """One go at one part."""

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
            raise with_place(error, f"row {self._rows}{part}")
        path = next(filter(os.path.isfile, texts_in(source.part(self._part), numbers=False)), None)
        self._chunker.fail(self._step.failure(self._part, error_text(error), path))

    def _own_reads(self) -> list[Read]:
        credit, part = self._chunker.credit, self._step.source.part(self._part)
        values = [(name, text) for name, value in part.items() for text in texts_in(value)]
        created = [file.read for file in self._chunker.created.of_call(self._reads, values)]
        if not credit.shares:
            return created
        return credit.credit(self._reads, values) + credit.returned(self._made, self._reads) + created

    def _add(self, buffer: Buffer, seconds: float) -> None:
        """The last buffer is empty, and carries what the part has read."""
        options, chunker, rows = self._step.options, self._chunker, len(buffer.weights)
        if wrote_any(self._reads):
            self._made += [text for text in texts_in(buffer.columns, numbers=False) if os.path.exists(text)]
        for values in buffer.columns.values():
            chunker.credit.note_place(sample_texts(values))
        packer = Packer(options.features, use_json=options.use_json)
        shape = Shape("replace", tuple(OutputKey(name, SET, True) for name in buffer.columns))
        batches = packer.batches(shape, buffer.columns, buffer.weights)
        self._buffers += 1
        digest = digests.seeded(self._step.source.digests[self._part], 1)
        call = buffer_call(
            digest, self._id, self._buffers, rows, chunker.own_reads([[] if rows else self._own_reads()])
        )
        chunker.add(Content(call, batches, packer.legend, seconds, packer.use_json), rows)

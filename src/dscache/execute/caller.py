"""Running some calls in this process. The kernel and every kind of worker do it the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from dscache import scope
from dscache.execute import file_names
from dscache.execute.call import Finished, Loop, columns_foreseen, is_async
from dscache.execute.call_async import Flight
from dscache.execute.call_generator import Attempt
from dscache.execute.chunker import Chunker
from dscache.execute.encode import Encoder
from dscache.execute.job import Job, Receipt
from dscache.execute.per_row import Batcher
from dscache.execute.state import Watch
from dscache.keys import Capture
from dscache.observe.attribution import ReadCredit
from dscache.observe.hooks import watching
from dscache.step import GeneratorStep, MapStep, Step

Perform = Callable[[np.ndarray], None]


def new_credit(step: Step, capture: Capture) -> ReadCredit:
    return ReadCredit(
        capture.reads,
        shares=not step.options.new_fingerprint,  # That stands for the function, and for files that no row names.
        remembers=capture.has_caches or bool(step.options.ignore),  # What is ignored may be a memo.
        by_folder=step.unit == "part",
    )


@contextmanager
def performing(
    job: Job,
    credit: ReadCredit,
    watch: Watch,
    rank: int | None,
    receive: Callable[[Receipt], None],
    wanted: Callable[[], bool] = lambda: True,
) -> Iterator[Perform]:
    """Gives a function that runs calls. Whatever has finished is committed on the way out."""
    step, chunker = job.step, Chunker(job.writer, credit, watch, job.pause, receive)
    with (
        scope.in_step(),
        chunker.collecting(wanted),
        file_names.watching(),
        watching(step.function, step.keywords),
    ):
        if isinstance(step, GeneratorStep):
            yield lambda calls: _generate(step, calls, chunker)
        else:
            assert isinstance(step, MapStep)
            yield _MapCaller(step, chunker, rank).perform


def _generate(step: GeneratorStep, calls: np.ndarray, chunker: Chunker) -> None:
    for part in calls[:, 0].tolist():
        Attempt(step, part, chunker).run()


class _MapCaller:
    def __init__(self, step: MapStep, chunker: Chunker, rank: int | None) -> None:
        self._step, self._encoder = step, Encoder(step, chunker)
        self._batcher = Batcher(step, may_sort=not chunker.watch.names) if step.per_row else None
        runner = Flight if is_async(step.function) else Loop
        self._runner = runner(step, chunker, self._encode, rank, self._encoder.halves)

    def perform(self, calls: np.ndarray) -> None:
        step = self._step
        if self._batcher:
            self._runner.run(self._batcher.blocks(calls))
        else:
            self._runner.run(step.source.blocks(calls, batched=step.options.batched, names=columns_foreseen(step)))

    def _encode(self, finished: Finished) -> int:
        if self._batcher and len(calls := finished.calls):
            rows = int(finished.inputs.block.lengths[calls].sum())
            self._batcher.ran(rows, finished.seconds, finished.inputs.read_by(int(calls[0])))
        return self._encoder.encode(finished)

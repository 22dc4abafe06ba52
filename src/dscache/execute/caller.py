"""Sets the kernel or a worker up to make a step's calls, and picks the runner for its kind of function."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from dscache import scope
from dscache.execute import decoding
from dscache.execute.call import Finished, SyncRunner, is_async, known_input_columns
from dscache.execute.call_async import AsyncRunner
from dscache.execute.call_generator import PartRunner
from dscache.execute.chunker import Chunker
from dscache.execute.encoder import Encoder
from dscache.execute.job import Job, Receipt
from dscache.execute.per_row import Batcher
from dscache.execute.state_check import StateCheck
from dscache.keys import Capture
from dscache.observe.credit import ReadCredit
from dscache.observe.hooks import watching
from dscache.step import GeneratorStep, MapStep, Step

Perform = Callable[[np.ndarray], None]


def new_credit(step: Step, capture: Capture) -> ReadCredit:
    """Make the record of which reads belong to which of a step's calls."""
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
    state_check: StateCheck,
    rank: int | None,
    receive: Callable[[Receipt], None],
    wanted: Callable[[], bool] = lambda: True,
) -> Iterator[Perform]:
    """Yield a function that makes calls. Finished calls are committed when the block ends, even in an error."""
    step, chunker = job.step, Chunker(job.writer, credit, state_check, job.pause, receive)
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
            yield _MapCaller(step, chunker, rank).perform


def _generate(step: GeneratorStep, calls: np.ndarray, chunker: Chunker) -> None:
    for part in calls[:, 0].tolist():
        PartRunner(step, part, chunker).run()


class _MapCaller:
    def __init__(self, step: MapStep, chunker: Chunker, rank: int | None) -> None:
        self._step, self._encoder = step, Encoder(step, chunker)
        self._batcher = Batcher(step, may_sort=not chunker.state_check.names) if step.per_row else None
        runner = AsyncRunner if is_async(step.function) else SyncRunner
        self._runner = runner(step, chunker, self._encode, rank, self._encoder.halves)

    def perform(self, calls: np.ndarray) -> None:
        step = self._step
        if self._batcher:
            self._runner.run(self._batcher.blocks(calls))
        else:
            self._runner.run(step.source.blocks(calls, batched=step.options.batched, names=known_input_columns(step)))

    def _encode(self, finished: Finished) -> int:
        if self._batcher and len(calls := finished.calls):
            rows = int(finished.inputs.block.lengths[calls].sum())
            self._batcher.ran(rows, finished.seconds, finished.inputs.read_by(int(calls[0])))
        return self._encoder.encode(finished)

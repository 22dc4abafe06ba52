"""Running calls on other processes, threads or machines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from dscache.execute.job import Job, Receipt
from dscache.execute.workers.borrowed import ThreadPool
from dscache.execute.workers.cluster import ClusterPool
from dscache.execute.workers.local import ProcessPool
from dscache.execute.workers.schedule import Pool, calls_together, schedule
from dscache.execute.workers.task import TaskRunner
from dscache.keys import Capture

__all__ = ["Runner", "Threads", "calls_together", "schedule", "start"]


@contextmanager
def start(job: Job, capture: Capture, calls: int, receive: Callable[[Receipt], None]) -> Iterator[Pool]:
    options = job.step.options
    with (
        job.pause.shared() if options.retries else nullcontext(),
        ProcessPool(job, capture, calls) if options.executor is None else ClusterPool(job, receive) as pool,
    ):
        yield pool

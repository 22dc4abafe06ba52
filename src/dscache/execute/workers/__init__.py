"""Running calls on other processes, threads or machines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from dscache.execute.job import Job, Receipt
from dscache.execute.workers.borrowed import Threads
from dscache.execute.workers.cluster import Cluster
from dscache.execute.workers.local import LocalPool
from dscache.execute.workers.schedule import Pool, calls_together, schedule
from dscache.execute.workers.task import Runner
from dscache.keys import Capture

__all__ = ["Runner", "Threads", "calls_together", "schedule", "start"]


@contextmanager
def start(job: Job, capture: Capture, calls: int, receive: Callable[[Receipt], None]) -> Iterator[Pool]:
    options = job.step.options
    with (
        job.pause.shared() if options.retries else nullcontext(),
        LocalPool(job, capture, calls) if options.executor is None else Cluster(job, receive) as pool,
    ):
        yield pool

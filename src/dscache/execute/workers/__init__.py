"""Running calls on other processes, threads or machines."""

from collections.abc import Callable

from dscache.execute.job import Job, Receipt
from dscache.execute.workers.borrowed import Threads
from dscache.execute.workers.cluster import Cluster
from dscache.execute.workers.local import LocalPool
from dscache.execute.workers.schedule import Pool, calls_together, schedule
from dscache.execute.workers.task import Runner
from dscache.keys import Capture

__all__ = ["Runner", "Threads", "calls_together", "schedule", "start"]


def start(job: Job, capture: Capture, calls: int, receive: Callable[[Receipt], None]) -> Pool:
    return LocalPool(job, capture, calls) if job.step.options.executor is None else Cluster(job, receive)

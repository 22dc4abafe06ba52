"""Running calls on other processes, threads or machines."""

from dscache.engine.job import Job
from dscache.engine.workers.executors import Remote, Threads
from dscache.engine.workers.local import LocalPool
from dscache.engine.workers.schedule import Pool, schedule
from dscache.keys import Capture

__all__ = ["Threads", "schedule", "start"]


def start(job: Job, capture: Capture, calls: int) -> Pool:
    return LocalPool(job, capture, calls) if job.work.options.executor is None else Remote(job)

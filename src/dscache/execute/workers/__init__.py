"""Running calls on other processes, threads or machines."""

from dscache.execute.job import Job
from dscache.execute.workers.executors import Remote, Threads
from dscache.execute.workers.local import LocalPool
from dscache.execute.workers.schedule import Pool, calls_together, schedule
from dscache.keys import Capture

__all__ = ["Threads", "calls_together", "schedule", "start"]


def start(job: Job, capture: Capture, calls: int) -> Pool:
    return LocalPool(job, capture, calls) if job.step.options.executor is None else Remote(job)

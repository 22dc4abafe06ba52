"""Runs missing calls, here or on workers. It knows no cache, only a writer that takes chunks."""

from dscache.execute.execution import Execution, Listener
from dscache.execute.job import Job

__all__ = ["Execution", "Job", "Listener"]

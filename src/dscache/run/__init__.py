"""One run of a step, from its recipe to its verdict. Start at `flow.py`."""

from dscache.run.flow import run
from dscache.run.forecast import explain

__all__ = ["explain", "run"]

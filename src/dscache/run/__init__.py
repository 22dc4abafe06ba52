"""One run of a step, from its recipe to its verdict. Start at `flow.py`."""

from dscache.run.flow import preview, run
from dscache.run.forecast import explain
from dscache.run.naming import last_label

__all__ = ["explain", "last_label", "preview", "run"]

"""One run of a step, from its recipe to its verdict. Start at `flow.py`."""

from dscache.run.flow import explain_step, preview_step, run_step
from dscache.run.naming import last_label

__all__ = ["explain_step", "last_label", "preview_step", "run_step"]

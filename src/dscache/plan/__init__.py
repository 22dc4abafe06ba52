"""Works out which of a step's calls are stored, and which are missing. Start at `match.py`."""

from dscache.plan.done import Done
from dscache.plan.match import adopt, match
from dscache.plan.plan import Plan
from dscache.plan.stored_plan import remember as remember_plan

__all__ = ["Done", "Plan", "adopt", "match", "remember_plan"]

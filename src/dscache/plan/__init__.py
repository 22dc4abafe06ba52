"""Which of a step's calls are stored, and which are missing."""

from dscache.plan.match import adopt, match
from dscache.plan.plan import Done, Plan

__all__ = ["Done", "Plan", "adopt", "match"]

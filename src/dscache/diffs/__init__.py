"""Shows what an edit did to a step's rows, from the stored calls of two runs. No function of the user's is called.

`sides` finds a result's calls, `pairing` lines two results up, `compare` counts what differs, and `result` shows it.
"""

from dscache.diffs.compare import TooSlow, compare
from dscache.diffs.result import Diff, Preview
from dscache.diffs.samples import Example
from dscache.diffs.sides import Side
from dscache.diffs.versions import first_rows, of_runs

__all__ = ["Diff", "Example", "Preview", "Side", "TooSlow", "compare", "first_rows", "of_runs"]

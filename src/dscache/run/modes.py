"""What each mode of a run may do. The stages ask these fields, and never the mode's name."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from dscache.options import DRY_RUN


@dataclass(frozen=True)
class Mode:
    recalls: bool = True  # It may return a stored result without planning.
    replaces: bool = False  # It makes every call again, and its results replace the stored ones.
    verifies: bool = False  # It makes the stored calls again, and compares.
    borrows: bool = True  # It may use other versions' rows that would then last.
    accepts: bool = True  # Among those, the rows of an accepted change.
    calls: bool = True  # It may call the user's function, to compute or to check.
    downloads: Literal["always", "if complete", "never"] = "always"  # The remote's rows for this step.
    uploads: bool = True
    writes: bool = True  # To the cache.
    reason: str = ""  # Why it computes although nothing has changed.


MODES = {
    "auto": Mode(),
    "refresh": Mode(recalls=False, replaces=True, borrows=False, reason="refresh was asked for"),
    "verify": Mode(recalls=False, verifies=True, reason="verify was asked for"),
    "cached-only": Mode(calls=False, downloads="if complete"),
    DRY_RUN: Mode(calls=False, downloads="if complete", uploads=False),
}
PREVIEW = Mode(accepts=False, downloads="never", uploads=False)  # It downloads only the rows that it shows.


def explaining(mode: Mode) -> Mode:
    """The mode of `explain`, which says what another mode would do and does none of it."""
    return replace(mode, calls=False, downloads="never", uploads=False, writes=False)

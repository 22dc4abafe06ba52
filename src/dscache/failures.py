"""Limits how many rows `on_error="skip"` may drop.

When many fail, the fault is not in the data, and going on would lose data or money.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from dscache.display.report import Failure, plural
from dscache.errors import BadValue, DscacheError

EARLY_FAILURES = 3  # This many, with nothing finished before them, are worth a warning.


def check_max_failures(value: object) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
    is_share = isinstance(value, Real) and 0 <= float(value) < 1
    if not (value is None or is_count or is_share):
        raise BadValue(f"max_failures must be a count such as 100, or a share below 1 such as 0.01, not {value!r}.")


@dataclass(frozen=True)
class FailureLimit:
    """Enforces `max_failures`, which is a count or a share of `total`.

    Where the total is unknown, a share is checked at the end.
    """

    max_failures: int | float | None
    total: int | None
    unit: str = "row"

    def check(self, failures: Sequence[Failure]) -> None:
        if (most := self._most()) is not None and len(failures) > most:
            raise DscacheError(
                f"{plural(len(failures), self.unit)} failed, which is more than max_failures={self.max_failures} "
                f"allows. The first was {failures[0]}. Finished calls are kept, so fix the cause and run it again."
            )

    def _most(self) -> float | None:
        if self.max_failures is None or isinstance(self.max_failures, Integral):
            return self.max_failures
        return None if self.total is None else self.max_failures * self.total

    def refuse_all_failed(self, failures: Sequence[Failure]) -> None:
        """Raise if there are failures. This is for the end of a step in which no call has succeeded."""
        if failures:
            raise DscacheError(
                f"Every {self.unit} failed ({len(failures):,} of them), so the fault is probably not in the data, and "
                f'on_error="skip" gives no result. The first was {failures[0]}. Fix that cause and run it again.'
            )

    def early_warning(self, failures: Sequence[Failure]) -> str:
        return (
            f"The first calls have all failed, starting with {failures[0]}. If that is no fault of the {self.unit}s, "
            "interrupt the step. --max-failures N (max_failures=) stops it by itself."
        )

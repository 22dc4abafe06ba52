"""The errors that calls end in, and how they name their rows."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from dscache.errors import BadType, BadValue
from dscache.store.format import KEPT


def refuse_some_none(modes: Collection[str]) -> None:
    if "none" in modes and len(modes) > 1:
        raise BadType(
            "The function returned None for some rows and a mapping for others. To drop rows, use cached_filter "
            "(or .filter). To leave a row as it is, return {}."
        )


def refuse_uneven(columns: dict[str, str], rows_in: int, rows_out: int) -> None:
    if rows_in != rows_out and (kept := [name for name, variant in columns.items() if variant == KEPT]):
        raise BadValue(
            f"A batch of {rows_in} rows came back with {rows_out}, so its columns are uneven: {kept} still have "
            f"{rows_in}. Return those too, or pass remove_columns={kept}."
        )


def with_place(error: BaseException, place: str) -> BaseException:
    """The same error, now naming its row: in its message where that is plain text, and otherwise in a note."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} (at {place})",)
    with suppress(AttributeError):
        if place not in str(error):
            error.__notes__ = [*getattr(error, "__notes__", ()), f"dscache: raised at {place}"]  # type: ignore[attr-defined, unused-ignore]
        error.dscache_place = place  # type: ignore[attr-defined]
    return error


def place_of(error: BaseException) -> str | None:
    """Set for an error that came from the user's function, or from what it returned."""
    return getattr(error, "dscache_place", None)

"""The errors of dscache. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from contextlib import suppress

from dscache.display.report import printable


class DscacheError(Exception):
    """The base of every error that dscache raises."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of a traceback, whose frames would all be internal."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {printable(str(self))}"]


class BadType(DscacheError, TypeError):
    """An argument or a returned value of the wrong type. `except TypeError` catches it, as with `datasets`."""


class BadValue(DscacheError, ValueError):
    """An argument or a returned value that cannot be used. `except ValueError` catches it, as with `datasets`."""


class StorageError(DscacheError, OSError):
    """A folder or file that cannot be read or written."""


class UnhashableError(DscacheError):
    """Something that the function reaches cannot be part of a key. The message gives the path to it."""


class CacheMiss(DscacheError):
    """A result had to come from the cache, and is not there. The message gives the reasons."""


class DryRunStop(BaseException):
    """Ends a cell under `--dry-run` or `--preview` at the first step that would compute. It may carry a preview."""


def suggest(name: str, known: Iterable[str]) -> str:
    return did_you_mean(difflib.get_close_matches(name, sorted(known), 3))


def did_you_mean(close: Iterable[str]) -> str:
    names = " or ".join(map(repr, close))
    return f" Did you mean {names}?" if names else ""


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

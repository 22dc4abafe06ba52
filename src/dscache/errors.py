"""The errors of dscache. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable
from contextlib import suppress

from dscache.display.report import printable


class DscacheError(Exception):
    """The base of every error that dscache raises.

    >>> try:
    ...     cached_map(dataset, clean)
    ... except dscache.DscacheError as error:
    ...     print(error)
    """

    def __init__(self, *args: object) -> None:
        """Spell out control codes in the message, which may quote the name of a file or a column."""
        super().__init__(*(printable(it) if isinstance(it, str) else it for it in args))

    def _render_traceback_(self) -> list[str]:
        """The lines that IPython shows in place of a traceback, whose frames would all be internal."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {printable(str(self))}"]


class BadType(DscacheError, TypeError):
    """An argument or a returned value of the wrong type. `except TypeError` catches it, as with `datasets`."""


class BadValue(DscacheError, ValueError):
    """An argument or a returned value that cannot be used. `except ValueError` catches it, as with `datasets`."""


class StorageError(DscacheError, OSError):
    """Raised when a folder or file cannot be read or written."""


class UnhashableError(DscacheError):
    """Raised when something that the function reaches cannot be part of a key. The message gives the path to it.

    Leave it out with `ignore=`, or say how to key it with `hash_funcs=` or `register_hasher`:

    >>> cached_map(dataset, look_up, ignore=["connection"])
    """


class CacheMiss(DscacheError):
    """Raised when a result has to come from the cache, and is not there. The message gives the reasons.

    >>> try:
    ...     tokenized = cached_map(dataset, tokenize, mode="cached-only")
    ... except dscache.CacheMiss as miss:
    ...     print(miss)
    """


class CheckFailed(DscacheError):
    """Raised when a check that the user asked for, with `--verify` or `--accept`, finds that rows differ."""


class DryRunStop(BaseException):
    """Ends a cell under `--dry-run` or `--preview` at the first step that would compute. It may carry a preview."""


def suggest(name: str, known: Iterable[str]) -> str:
    return did_you_mean(difflib.get_close_matches(name, sorted(known), 3))


def did_you_mean(close: Iterable[str]) -> str:
    names = " or ".join(map(repr, close))
    return f" Did you mean {names}?" if names else ""


def with_place(error: BaseException, place: str) -> BaseException:
    """Add the row at which an error was raised: to its message where that is plain text, and otherwise as a note."""
    place = printable(place)
    if len(error.args) == 1 and isinstance(error.args[0], str) and str(error) == error.args[0]:
        error.args = (f"{error.args[0]} (at {place})",)
    with suppress(AttributeError):
        if place not in str(error):
            error.__notes__ = [*getattr(error, "__notes__", ()), f"dscache: raised at {place}"]  # type: ignore[attr-defined, unused-ignore]
        error.dscache_place = place  # type: ignore[attr-defined]
    return error


def mark_as_functions(error: BaseException) -> None:
    """Mark an error as raised by the step's function itself, and not about what the function returned."""
    with suppress(AttributeError):
        error.dscache_from_function = True  # type: ignore[attr-defined]


def is_dscaches_limit(error: BaseException) -> bool:
    """Whether `datasets` alone might not meet an error: it is not the function's own, nor one that was asked for."""
    if not isinstance(error, Exception) or isinstance(error, CacheMiss | CheckFailed):
        return False
    is_about_our_row = type(getattr(error, "obj", None)).__module__.startswith("dscache.")  # An `AttributeError`.
    return isinstance(error, DscacheError) or is_about_our_row or not getattr(error, "dscache_from_function", False)


def place_of(error: BaseException) -> str | None:
    """The row at which the user's function, or its output, caused an error. None for any other error."""
    return getattr(error, "dscache_place", None)

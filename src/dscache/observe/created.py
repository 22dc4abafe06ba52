"""Decides which of the files that a call wrote must still be there for the call to be reused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dscache.muting import unobserved
from dscache.observe.attribution import CallValues, Value
from dscache.observe.reads import CREATED, MISSING, REWRITTEN, WRITTEN, Read, Writing, path_of, probe

_MOST_REMEMBERED = 200_000  # Names. Beyond this, a file that is written again counts by its content.


class CreatedFile(NamedTuple):
    read: Read
    named_by: frozenset[Value]  # The values of the call that appear in its name.


class CreatedFiles:
    """Follows the files that the calls of one run create.

    A call's own file counts by its content, since other code may overwrite it. A file that every call writes anew, such
    as a status file, only has to exist, and only for the first call. If that call reads it back, it is scratch and does
    not count. A folder counts only if the row names it, since a folder for logs need not be there.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._undecided: dict[str, tuple[Read, bool]] = {}  # The first call's files, and whether it read each back.
        self._has_other_names = False  # A later call has written to a new name.

    def settle(self) -> list[Read]:
        """The first call's files that no row names and no later call has overwritten, when its chunk is committed."""
        undecided, self._undecided = self._undecided.values(), {}
        return [read for read, is_read_back in undecided if self._has_other_names or not is_read_back]

    def of_call(self, reads: Iterable[Read], values: Sequence[Value]) -> Iterator[CreatedFile]:
        """Yield the files and folders that count, among those that one call with these values wrote."""
        writes = [read for read in reads if read.kind == WRITTEN]
        read_back = {read.name for read in writes if read.digest == Writing.READ_BACK}
        created = dict.fromkeys(read for read in writes if read.digest == Writing.CREATED)
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        call_values, has_examples = CallValues(values, by_folder=False), bool(self._seen)
        for write in (write for write in writes if write.digest == Writing.FOLDER):
            if (named_by := _naming(path := str(path_of(write)), call_values)) and os.path.isdir(path):
                yield CreatedFile(probe(REWRITTEN, path)._replace(name=write.name), named_by)
        for write in created:
            path, is_repeated = str(path_of(write)), hash(write.name) in self._seen
            self._seen.add(hash(write.name))
            named_by = _naming(path, call_values)
            is_own = bool(named_by or has_examples) and not is_repeated
            self._has_other_names |= has_examples and not is_repeated
            self._undecided.pop(write.name, None)
            if not (is_own or is_repeated) and os.path.isfile(path):
                with unobserved():
                    self._undecided[write.name] = (
                        probe(CREATED, path)._replace(name=write.name),
                        write.name in read_back,
                    )
            if is_own or named_by or not (is_repeated or write.name in read_back):
                with unobserved():
                    read = probe(CREATED if is_own and os.path.isfile(path) else REWRITTEN, path)
                if read.digest != MISSING:
                    yield CreatedFile(read._replace(name=write.name), named_by)


def wrote_any(reads: Iterable[Read]) -> bool:
    return any(read.kind == WRITTEN for read in reads)


def _naming(path: str, call_values: CallValues) -> frozenset[Value]:
    """The call's values that appear in a file's name, or are the name of its folder.

    Folders further up are not looked at, since an id may fit one such as `run0` by chance.
    """
    folder, name = os.path.split(path)
    in_folder = (match for match in call_values.matches_in(os.path.basename(folder)) if len(match.pattern) < 2)
    return frozenset(match.value for match in (*call_values.matches_in(name), *in_folder))

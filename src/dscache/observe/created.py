"""Which of the files that a call wrote must still be there for it to be reused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dscache.muting import unobserved
from dscache.observe.attribution import Claimants, Value
from dscache.observe.reads import CREATED, MISSING, REWRITTEN, WRITTEN, Read, Writing, path_of, probe

_MOST_REMEMBERED = 200_000  # Names. Beyond this, a file that is written again counts by its content.


class CreatedFile(NamedTuple):
    read: Read
    named_by: frozenset[Value]  # The values of the call that appear in its name.


class CreatedFiles:
    """Follows the files that the calls of one run create.

    A call's own file counts by its content, since other code may overwrite it. A file that every call writes anew,
    such as a status file, only has to exist, and only for the first. If that reads it back, it is scratch.
    A folder counts only if the row names it, since a folder for logs need not be there.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def of_call(self, reads: Iterable[Read], values: Sequence[Value]) -> Iterator[CreatedFile]:
        writes = [read for read in reads if read.kind == WRITTEN]
        read_back = {read.name for read in writes if read.digest == Writing.READ_BACK}
        created = dict.fromkeys(read for read in writes if read.digest == Writing.CREATED)
        if len(self._seen) > _MOST_REMEMBERED:
            self._seen.clear()
        claimants, has_examples = Claimants(values, by_folder=False), bool(self._seen)
        for write in (write for write in writes if write.digest == Writing.FOLDER):
            if (named_by := _naming(path := str(path_of(write)), claimants)) and os.path.isdir(path):
                yield CreatedFile(probe(REWRITTEN, path)._replace(name=write.name), named_by)
        for write in created:
            path, is_repeated = str(path_of(write)), hash(write.name) in self._seen
            self._seen.add(hash(write.name))
            named_by = _naming(path, claimants)
            is_own = bool(named_by or has_examples) and not is_repeated
            if is_own or named_by or not (is_repeated or write.name in read_back):
                with unobserved():
                    read = probe(CREATED if is_own and os.path.isfile(path) else REWRITTEN, path)
                if read.digest != MISSING:
                    yield CreatedFile(read._replace(name=write.name), named_by)


def wrote_any(reads: Iterable[Read]) -> bool:
    return any(read.kind == WRITTEN for read in reads)


def _naming(path: str, claimants: Claimants) -> frozenset[Value]:
    """The values that appear in a file's name, or are its folder's. Further up, as in `run0`, an id fits by chance."""
    folder, name = os.path.split(path)
    in_folder = (claim for claim in claimants.claims_on(os.path.basename(folder)) if len(claim.pattern) < 2)
    return frozenset(claim.value for claim in (*claimants.claims_on(name), *in_folder))

"""Which of the files that a call wrote must still be there for it to be reused."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from dscache.muting import unobserved
from dscache.observe.claims import Claimants, Value
from dscache.observe.reads import CREATED, MISSING, REWRITTEN, WRITTEN, Read, Writing, path_of, probe

_MOST_REMEMBERED = 200_000  # Names. Beyond this, a file that is written again counts by its content.


class CreatedFile(NamedTuple):
    read: Read
    named_by: frozenset[Value]  # The values of the call that appear in its name.


class CreatedFiles:
    """Follows the files that the calls of one run create.

    A call's own file counts by its content, since other code may overwrite it. A file that every call writes anew,
    such as a status file, only has to exist. If the call also reads it back, it is scratch and does not count.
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
        for write in created:
            path, is_repeated = str(path_of(write)), hash(write.name) in self._seen
            self._seen.add(hash(write.name))
            named_by = frozenset(claim.value for claim in claimants.claims_on(_end_of(path)))
            is_own = bool(named_by or has_examples) and not is_repeated
            if is_own or named_by or write.name not in read_back:
                with unobserved():
                    read = probe(CREATED if is_own and os.path.isfile(path) else REWRITTEN, path)
                if read.digest != MISSING:
                    yield CreatedFile(read._replace(name=write.name), named_by)


def wrote_any(reads: Iterable[Read]) -> bool:
    return any(read.kind == WRITTEN for read in reads)


def _end_of(path: str) -> str:
    """The file's name and its folder's. A number further up, as in `/tmp/run-0`, equals a row's id by chance."""
    return os.path.join(os.path.basename(os.path.dirname(path)), os.path.basename(path))

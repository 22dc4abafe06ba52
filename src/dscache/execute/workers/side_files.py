"""Whether the files that a function read on a worker are the same as here, where the step was asked for."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator

from dscache.errors import DscacheError
from dscache.execute.workers.task import Reply, TaskRunner
from dscache.fs.contents import status_of
from dscache.observe import packages
from dscache.observe.reads import CREATED, IN_DOUBT, MISSING, REWRITTEN, Read, holds, path_of, shown
from dscache.store.format import load_reads

_NOT_FOUND = FileNotFoundError.__name__
_CODE = ("module", packages.PACKAGE, packages.DATA)


def reads_behind(runner: TaskRunner, reply: Reply) -> list[Read]:
    """On the worker: what a task's calls have read, also those that failed."""
    reads = runner.credit.shared()
    for chunk in reply.receipt.chunks:
        texts = chunk.calls("reads").drop_null().unique().to_pylist()
        reads += [*chunk.reads, *(read for text in texts for read in load_reads(text))]
    reads += [Read("file", path, MISSING) for path in _not_found(reply) if not os.path.exists(path)]
    return list(dict.fromkeys(reads))


def _not_found(reply: Reply) -> Iterator[str]:
    """A file that one row names is no shared read, and a call that failed is in no chunk."""
    yield from (lost.path for lost in reply.receipt.failures if lost.path and lost.error.startswith(_NOT_FOUND))
    if isinstance(reply.error, FileNotFoundError) and isinstance(reply.error.filename, str):
        yield reply.error.filename


class _WorkerReadCheck:
    """In the parent, for one step."""

    def __init__(self) -> None:
        self._started = time.time_ns()

    def check(self, reads: list[Read]) -> list[str]:
        """Raises if a file differs. The variables that differ may be meant to, so they only get the returned notes."""
        notes = []
        for read in reads:
            if read.kind in (CREATED, REWRITTEN) or read.digest == IN_DOUBT or holds(read):
                continue
            if (path := path_of(read)) is None and read.kind not in _CODE:
                notes.append(
                    f"The function reads {read.name}, which differs on a worker, so those rows will be computed again "
                    f"next time. If it makes no difference to them, pass ignore=[{read.name!r}]."
                )
            elif path is None or not self._has_changed(path):
                raise _differing_file_error(read, path)
        return notes

    def _has_changed(self, path: str) -> bool:
        """A file that is edited here during the step is treated as without workers: its rows serve only this once."""
        status = status_of(path)
        return status is not None and max(status.st_ctime_ns, status.st_mtime_ns) > self._started


def _differing_file_error(read: Read, path: str | None) -> DscacheError:
    name = shown(read.name)
    if read.digest == MISSING:
        finding = "which a worker does not have"
    elif path and not os.path.exists(path):
        finding = "which a worker has and this process does not"
    else:
        finding = "and a worker has another version of it than this process"
    return DscacheError(
        f"The function uses {name}, {finding}. That worker's rows are not used. Give all of them the same file under "
        f"the same path, or load it here and let the function capture its content. If it makes no difference to the "
        f"rows, pass ignore=[{name!r}]."
    )

"""Reading the files of a batch into its rows, and finding the rows that cannot be saved."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from dscache.code.secrets import error_text
from dscache.display.report import size
from dscache.errors import BadValue, DscacheError
from dscache.fs import contents
from dscache.fs.urls import is_url, local_path
from dscache.save.batches import Batch
from dscache.save.digests import by_content
from dscache.save.feeds import Columns
from dscache.save.problems import FILES_NAMED, Problem, shown
from dscache.save.records import Features
from dscache.tables import arrays, decodable, hf, media


@dataclass(frozen=True)
class Piece:
    """Rows that are ready to be one record batch."""

    features: Features
    columns: Columns
    contents: Columns  # The same rows, as `by_content` gives them.
    source_rows: int
    skipped: list[int]
    checked: bool

    @property
    def bytes(self) -> int:
        return sum(array.nbytes for array in self.columns.values())


class _File(NamedTuple):
    content: pa.Buffer
    digest: str
    settled_status: contents.Status | None


@dataclass(frozen=True)
class Loader:
    readers: int
    check_media: bool

    def load(self, batch: Batch) -> tuple[Piece, list[Problem]]:
        """The rows with their files embedded, less those that have a problem, and one problem for each of those."""
        problems = {problem.row: problem for problem in too_large(batch)}
        files = self._read_files(batch, problems)
        buffers = {path: file.content for path, file in files.items()}
        if self.check_media:
            for problem in _undecodable(batch, _without(batch.rows, problems), buffers):
                problems.setdefault(problem.row, problem)
        named = batch.stretch.take(_without(batch.rows, problems))
        columns = {name: media.embed(array, batch.features[name], buffers) for name, array in named.items()}
        compared = by_content(named, batch.features, {path: file.digest for path, file in files.items()})
        skipped = [row - batch.first for row in sorted(problems)]
        piece = Piece(batch.features, columns, compared, len(batch), skipped, self.check_media)
        return piece, [problems[row] for row in sorted(problems)]

    def _read_files(self, batch: Batch, problems: dict[int, Problem]) -> dict[str, _File]:
        """Adds to `problems`."""
        wanted = [(row, path) for row, path in zip(batch.owners.tolist(), batch.paths) if row not in problems]
        paths = list(dict.fromkeys(path for _, path in wanted))
        found = dict(zip(paths, self._read_all(paths)))
        for row, path in wanted:
            if isinstance(error := found[path], Exception):
                problems.setdefault(row, _unreadable(row, path, error))
        files = {path: file for path, file in found.items() if isinstance(file, _File)}
        for path, file in files.items():
            if file.settled_status:
                contents.remember(local_path(path), file.settled_status, file.digest)
        return files

    def _read_all(self, paths: list[str]) -> Iterable[_File | Exception]:
        if self.readers == 1:
            return map(_read, paths)
        with ThreadPoolExecutor(self.readers) as pool:
            return list(pool.map(_read, paths))


def file_digests(batch: Batch) -> dict[str, str | None]:
    """None for a file that cannot be read. A local file is opened only if it may have changed."""
    paths = batch.paths.tolist()
    digests = dict(zip(paths, contents.digest_files([local_path(path) for path in paths], batch.statuses.tolist())))
    for path in [path for path, digest in digests.items() if digest is None and is_url(path)]:
        digests[path] = file.digest if isinstance(file := _read(path), _File) else None
    return digests


def evident_problems(batch: Batch) -> list[Problem]:
    """Those that show without reading a file."""
    problems = list(too_large(batch))
    for row, path, status in zip(batch.owners.tolist(), batch.paths, batch.statuses):
        if status is None and not is_url(path) and isinstance(error := _read(path), Exception):
            problems.append(_unreadable(row, path, error))
    return sorted(problems, key=lambda problem: problem.row)


def too_large(batch: Batch) -> Iterator[Problem]:
    is_too_large = batch.sizes > arrays.ROW_BYTES
    for row, length in zip(batch.rows[is_too_large], batch.sizes[is_too_large]):
        paths = [shown(path) for path in batch.paths[batch.owners == row][:FILES_NAMED]]
        files = f" with {', '.join(paths)}" if paths else ""
        text = f"it takes {size(length)}{files}, and one Arrow row holds at most 2 GiB"
        yield Problem(int(row), text, paths[0] if paths else None, BadValue)


def _without(rows: np.ndarray, problems: dict[int, Problem]) -> np.ndarray:
    return rows[~np.isin(rows, list(problems))] if problems else rows


def _read(path: str) -> _File | Exception:
    try:
        if not is_url(path):
            return _read_local(local_path(path))
        with hf.xopen(path, "rb") as remote:
            content = remote.read()
        return _File(pa.py_buffer(content), xxhash.xxh3_128_hexdigest(content), None)
    except Exception as error:
        return error


def _read_local(path: str) -> _File:
    """Into Arrow's pool, which reuses its pages. Fresh ones for each file would cost more than the read."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise OSError(0, "not a file")
    is_settled = contents.settled(status)
    with open(path, "rb") as file:
        buffer = pa.allocate_buffer(status.st_size)
        content = buffer.slice(0, file.readinto(buffer))
    return _File(content, xxhash.xxh3_128_hexdigest(content), status if is_settled else None)


def _unreadable(row: int, path: str, error: Exception) -> Problem:
    cause = getattr(error, "strerror", None) or error_text(error)
    return Problem(row, f"{shown(path)} cannot be read ({cause})", path)


def _undecodable(batch: Batch, rows: np.ndarray, buffers: dict[str, pa.Buffer]) -> Iterator[Problem]:
    for name, array in batch.stretch.take(rows).items():
        for feature, storage, owners in media.find(array, batch.features[name], rows):
            for row, value in zip(owners.tolist(), storage.to_pylist()):
                if value and (value["bytes"] is not None or value["path"] is not None):
                    content = buffers[value["path"]].to_pybytes() if value["bytes"] is None else value["bytes"]
                    yield from _check(row, feature, content, value["path"])


def _check(row: int, feature: hf.Feature, content: bytes, path: str | None) -> Iterator[Problem]:
    try:
        decodable.check(feature, content, path)
    except (DscacheError, ImportError):  # A decoder is missing, which is no fault of the row.
        raise
    except Exception as error:
        subject = shown(path) if path else f"its {type(feature).__name__.lower()}"
        yield Problem(row, f"{subject} does not decode ({error_text(error)})", path, BadValue)

"""Reads media files into their rows, finds the rows that cannot be saved, and digests rows as a shard would hold them.

In these digests a media value counts by its bytes and its file name. So a file equals the same bytes embedded, in
whatever folder it lies.
"""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from dscache.display.report import size
from dscache.display.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.fs import contents
from dscache.fs.files import digest_json
from dscache.fs.urls import is_url, local_path
from dscache.save.batches import Batch
from dscache.save.format import Features
from dscache.save.problems import FILES_NAMED, RowProblem, shown
from dscache.save.source_rows import Columns
from dscache.tables import arrays, decodable, digests, hf, media

Item = TypeVar("Item")
ByPath = Mapping[str, Item]
FileDigests = ByPath[str | None]
_AFTER_URL = re.compile(r"(\?|::).*")  # A query, or the archive that holds the file.
_QUERY = re.compile(r"\?[\w-]+=.*")  # In a file name, as `datasets` leaves it when it embeds a URL.


@dataclass(frozen=True)
class EmbeddedBatch:
    """Rows with their media embedded, ready to be written as one record batch."""

    features: Features
    columns: Columns
    contents: Columns  # The same rows, as `with_media_digests` gives them.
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
class Embedder:
    """Reads the media files of batches on `readers` threads. With `check_media` it also decodes them.

    With `hides_paths`, no media value keeps more than a file name: neither the folder of one that was already embedded,
    nor the query of a URL.
    """

    readers: int
    check_media: bool
    hides_paths: bool

    def load(self, batch: Batch) -> tuple[EmbeddedBatch, list[RowProblem]]:
        """Embed a batch's files. Returns the rows that can be saved, and a problem for each of the others."""
        problems = {problem.row: problem for problem in too_large(batch)}
        files = self._read_files(batch, problems)
        buffers: ByPath[pa.Buffer] = {path: file.content for path, file in files.items()}
        if self.check_media:
            for problem in _undecodable(batch, _without(batch.rows, problems), buffers):
                problems.setdefault(problem.row, problem)
        named = batch.row_range.take(_without(batch.rows, problems))
        compared = self.contents(named, batch.features, {path: file.digest for path, file in files.items()})
        named, buffers = self._renamed(named, batch.features, buffers)
        columns = {name: media.embed(array, batch.features[name], buffers) for name, array in named.items()}
        skipped = [row - batch.first for row in sorted(problems)]
        embedded = EmbeddedBatch(batch.features, columns, compared, len(batch), skipped, self.check_media)
        return embedded, [problems[row] for row in sorted(problems)]

    def contents(self, columns: Columns, features: Features, files: FileDigests) -> Columns:
        """What `with_media_digests` would give for some source rows once they are saved."""
        columns, files = self._renamed(columns, features, files)
        return with_media_digests(columns, features, files)

    def _renamed(self, columns: Columns, features: Features, files: ByPath[Item]) -> tuple[Columns, ByPath[Item]]:
        """Source rows, and something about each file that they name, under the paths that `hides_paths` asks for."""
        if not self.hides_paths:
            return columns, files
        return _replace_media(columns, features, _with_bare_names), {_stand_in(path): files[path] for path in files}

    def _read_files(self, batch: Batch, problems: dict[int, RowProblem]) -> dict[str, _File]:
        """Read a batch's files, by path. A row whose file cannot be read is added to `problems`."""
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
    """The digest of each file of a batch, or None if it cannot be read.

    A local file is opened only if it may have changed.
    """
    paths = batch.paths.tolist()
    digests = dict(zip(paths, contents.digest_files([local_path(path) for path in paths], batch.statuses.tolist())))
    for path in [path for path, digest in digests.items() if digest is None and is_url(path)]:
        digests[path] = file.digest if isinstance(file := _read(path), _File) else None
    return digests


def evident_problems(batch: Batch) -> list[RowProblem]:
    """The problems of a batch that show without reading its files: missing files, and rows too large for Arrow."""
    problems = list(too_large(batch))
    for row, path, status in zip(batch.owners.tolist(), batch.paths, batch.statuses):
        if status is None and not is_url(path) and isinstance(error := _read(path), Exception):
            problems.append(_unreadable(row, path, error))
    return sorted(problems, key=lambda problem: problem.row)


def too_large(batch: Batch) -> Iterator[RowProblem]:
    is_too_large = batch.sizes > arrays.ROW_BYTES
    for row, length in zip(batch.rows[is_too_large], batch.sizes[is_too_large]):
        paths = [shown(path) for path in batch.paths[batch.owners == row][:FILES_NAMED]]
        files = f" with {', '.join(paths)}" if paths else ""
        text = f"it takes {size(length)}{files}, and one Arrow row holds at most 2 GiB"
        yield RowProblem(int(row), text, paths[0] if paths else None, BadValue)


def _without(rows: np.ndarray, problems: dict[int, RowProblem]) -> np.ndarray:
    return rows[~np.isin(rows, list(problems))] if problems else rows


def _read(path: str) -> _File | Exception:
    """Read a local file or a URL. An error is returned, not raised."""
    try:
        if not is_url(path):
            return _read_local(local_path(path))
        with hf.xopen(path, "rb") as remote:
            content = remote.read()
        return _File(pa.py_buffer(content), xxhash.xxh3_128_hexdigest(content), None)
    except Exception as error:
        return error


def _read_local(path: str) -> _File:
    """Read a local file into an Arrow buffer.

    Arrow's pool reuses memory, where fresh pages would cost more than the read.
    """
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):  # Opening a pipe would wait for ever.
        raise OSError(0, "not a file")
    is_settled = contents.settled(status)
    with open(path, "rb") as file:
        buffer = pa.allocate_buffer(status.st_size)
        content = buffer.slice(0, file.readinto(buffer))
    return _File(content, xxhash.xxh3_128_hexdigest(content), status if is_settled else None)


def _unreadable(row: int, path: str, error: Exception) -> RowProblem:
    cause = getattr(error, "strerror", None) or error_text(error)
    return RowProblem(row, f"{shown(path)} cannot be read ({cause})", path)


def _undecodable(batch: Batch, rows: np.ndarray, buffers: ByPath[pa.Buffer]) -> Iterator[RowProblem]:
    for name, array in batch.row_range.take(rows).items():
        for feature, storage, owners in media.find(array, batch.features[name], rows):
            for row, value in zip(owners.tolist(), storage.to_pylist()):
                if value and (value["bytes"] is not None or value["path"] is not None):
                    content = buffers[value["path"]].to_pybytes() if value["bytes"] is None else value["bytes"]
                    yield from _check(row, feature, content, value["path"])


def _check(row: int, feature: hf.Feature, content: bytes, path: str | None) -> Iterator[RowProblem]:
    try:
        decodable.check(feature, content, path)
    except (DscacheError, ImportError):  # A decoder is missing, which is no fault of the row.
        raise
    except Exception as error:
        subject = shown(path) if path else f"its {type(feature).__name__.lower()}"
        yield RowProblem(row, f"{subject} does not decode ({error_text(error)})", path, BadValue)


def with_media_digests(columns: Columns, features: Features, files: FileDigests) -> Columns:
    """The columns with each media value replaced by the digest of its bytes and its file name."""
    return _replace_media(columns, features, partial(_digests_and_names, files=files))


def span_digest(contents: Columns) -> str:
    """One digest of some rows, given as `with_media_digests` returns them."""
    return digest_json({name: digests.digest_chunks([contents[name]]) for name in sorted(contents)})


def anchors(contents: Columns, rows: int) -> np.ndarray:
    """A 64-bit digest of each row. It only suggests where a shard may start, so 64 bits are enough."""
    state = digests.seeded("0" * 32, rows)
    for name in sorted(contents):
        digests.absorb_array(state, contents[name])
    return np.asarray(state[0])


def _replace_media(columns: Columns, features: Features, change: Callable[[pa.Array], pa.Array]) -> Columns:
    """The columns with each array of media, at any depth, replaced by what `change` makes of it."""
    return {name: _replace_in(array, features[name], change) for name, array in columns.items()}


def _replace_in(array: pa.Array, feature: hf.Feature, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    if not media.holds(feature):
        return array
    if media.is_media(feature):
        return change(array)
    nulls = arrays.null_mask(array)
    if isinstance(feature, dict):
        children = dict(zip((field.name for field in array.type), array.flatten()))
        return arrays.struct(_replace_media(children, feature, change), nulls)
    items, offsets = arrays.unnest(array)
    return arrays.nest(_replace_in(items, feature.feature, change), offsets, nulls)


def _with_bare_names(storage: pa.Array) -> pa.Array:
    if storage.type != media.STORAGE:
        return storage
    embedded, paths = storage.flatten()
    values = zip(paths.to_pylist(), arrays.null_mask(embedded).tolist())
    names = [path and (_stand_in(path) if is_file else _bare_name(path)) for path, is_file in values]
    return arrays.struct({"bytes": embedded, "path": pa.array(names, pa.string())}, arrays.null_mask(storage))


def _stand_in(path: str) -> str:
    """A path that ends in the file's bare name, which is all that embedding keeps, and still differs between files."""
    return f"{digest_json(path)}/{_bare_name(path)}"


def _bare_name(path: str) -> str:
    return re.split(r"[/\\]", (_AFTER_URL if is_url(path) else _QUERY).sub("", path))[-1]


def _digests_and_names(storage: pa.Array, files: FileDigests) -> pa.Array:
    if storage.type != media.STORAGE:
        return storage
    embedded, paths = storage.flatten()
    found, names = _digests_of(embedded), paths.to_pylist()
    for position in media.backing(storage)[0].tolist():
        found[position], names[position] = files.get(names[position]), os.path.basename(names[position])
    fields = {"digest": pa.array(found, pa.string()), "name": pa.array(names, pa.string())}
    return arrays.struct(fields, arrays.null_mask(storage))


def _digests_of(values: pa.Array) -> list[str | None]:
    if values.null_count == len(values):
        return [None] * len(values)
    data, offsets = memoryview(values.buffers()[2] or b""), arrays.offsets_of(values).tolist()
    spans = zip(arrays.null_mask(values).tolist(), offsets, offsets[1:])
    return [None if is_null else xxhash.xxh3_128_hexdigest(data[start:stop]) for is_null, start, stop in spans]

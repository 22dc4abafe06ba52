"""Works out which file reads belong to one call alone: the files that its row names, and the files that it created."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain, filterfalse, product

import numpy as np
import pyarrow as pa

from dscache.execute.arguments import Inputs
from dscache.execute.call import Finished
from dscache.execute.chunker import Chunker
from dscache.execute.decoding import paths_of
from dscache.execute.outputs import Group
from dscache.observe.attribution import Value, sample_texts, texts_in
from dscache.observe.created import CreatedFile, wrote_any
from dscache.observe.reads import Read, holds, path_of
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.step.sources.media_files import read_media
from dscache.store.format import Signature
from dscache.tables import arrays, media
from dscache.tables.encode import Converted

Reads = dict[int, list[Read]]  # By the number of a call in its block.


class CallReads:
    """Sorts the reads that were observed into those of single calls and those that the whole step shares."""

    def __init__(self, step: MapStep, chunker: Chunker) -> None:
        self._step, self._chunker, self._attribution = step, chunker, chunker.attribution
        self._created: dict[int, list[CreatedFile]] = {}  # By call, for the calls that are being encoded.
        self._flat: dict[str, tuple[pa.Array, list[str | int | None]]] = {}  # By column, for the latest block.

    def of_calls(self, finished: Finished) -> Reads:
        """The reads that belong to each call alone. `ReadAttribution` keeps the shared ones."""
        inputs, attribution, self._created = finished.inputs, self._attribution, {}
        if not (attribution.has_named or any(map(attribution.is_news, finished.reads.values()))):
            return {}
        calls = sorted({*map(int, finished.calls), *finished.errors})
        with_media = [name for name in inputs if media.holds(inputs.view.features[name])]
        own = {call: self._own(inputs, call, finished.reads.get(call, []), with_media) for call in calls}
        if wrote_any(chain.from_iterable(finished.reads.values())):
            self._created = {call: self._created_by(finished, call) for call in map(int, finished.calls)}
        for call, files in self._created.items():
            own[call] += (file.read for file in files)
        return {call: reads for call, reads in own.items() if reads}

    def _created_by(self, finished: Finished, call: int) -> list[CreatedFile]:
        if not wrote_any(seen := finished.reads.get(call, [])):
            return []
        values = self._values(finished.inputs.block, call, finished.inputs.read_by(call))
        return list(self._chunker.created.of_call(seen, values))

    def of_rows(self, finished: Finished, batches: Iterable[int]) -> Reads:
        """Share out the reads of some batches among their rows. All rows depend on a created file that no row names."""
        block, found = finished.inputs.block, {}
        for call in batches:
            names, created = finished.inputs.read_by(call), defaultdict[Value, list[Read]](list)
            for file in self._created.get(call, ()):
                self._chunker.depend_on([] if file.named_by else [file.read])
                for value in file.named_by:
                    created[value].append(file.read)
            for row in range(block.bounds[call], block.bounds[call + 1]):
                values = self._values(block.by_row, row, names) if created else []
                own = [read for value in values for read in created.get(value, ())]
                found[row] = self._named(block.by_row, row, names, []) + own
        return found

    def _own(self, inputs: Inputs, call: int, seen: list[Read], with_media: list[str]) -> list[Read]:
        """The reads that belong to one call, without those of its media files, which `media_reads` lists."""
        block, names, decoding = inputs.block, inputs.read_by(call), inputs.decoding
        for name in with_media:
            if name in names and (name not in decoding.columns or not decoding.is_quiet):
                files = set(decoding.files_of(name, block.bounds[call : call + 2]))
                seen = [read for read in seen if read.kind != "file" or path_of(read) not in files]
        return self._named(block, call, names, seen)

    def _named(self, block: Block, call: int, names: list[str], seen: list[Read]) -> list[Read]:
        if not (seen or self._attribution.has_named):
            return []
        return self._attribution.attribute(seen, self._values(block, call, names))

    def _values(self, block: Block, call: int, names: list[str]) -> list[Value]:
        """The texts and ids that a call has seen, any of which may name a file."""
        values: list[Value] = [(name, text) for name in names for text in self._texts(block, name, call)]
        if self._step.options.with_indices:
            values += [("", str(index)) for index in self._step.indices(block.rows_of(call)).tolist()]
        return values

    def _texts(self, block: Block, name: str, call: int) -> Iterable[str]:
        """The strings and ids in a call's part of a column. A flat column is converted once for the whole block."""
        if name in block.heavy or not _is_text_or_id(block.column(name).type):
            return _texts(block.arrow(name, call))
        if self._flat.get(name, (None,))[0] is not block.column(name):
            self._flat[name] = block.column(name), block.column(name).to_pylist()
        values = self._flat[name][1]
        if not block.batched:
            return texts_in(values[call])
        return chain.from_iterable(map(texts_in, values[block.bounds[call] : block.bounds[call + 1]]))

    def add_returned(self, group: Group, seen: Reads, own: Reads, made_by: np.ndarray | None = None) -> None:
        """Add to `own` the created files that outputs name. For rows of batches, `made_by` has each one's batch."""
        attribution, bounds = self._attribution, arrays.running(group.counts)
        wrote = any(map(wrote_any, seen.values()))
        for values in group.columns.values():
            if not isinstance(values, list | Converted):
                continue
            attribution.note_place(samples := sample_texts(values))
            if not (wrote or any(map(attribution.is_new_file, samples))):
                continue
            makers = group.calls if made_by is None else made_by
            for call, maker, start, stop in zip(group.calls.tolist(), makers.tolist(), bounds, bounds[1:]):
                texts = (text for value in values[start:stop] for text in texts_in(value, numbers=False))
                if made := attribution.returned(texts, seen.get(maker, ())):
                    own.setdefault(call, []).extend(made)


def media_reads(
    finished: Finished, made_by: np.ndarray, block: Block, calls: np.ndarray, signature: Signature
) -> Reads:
    """The reads of the media files that some calls of `block` decoded. `made_by` has the call of the function behind
    each stored call.

    A file that counts by content is part of the call's digest already. It is listed only if it has changed since it was
    decoded, so that the call is not reused.
    """
    inputs, found = finished.inputs, dict[int, list[Read]]()
    if not any(media.holds(inputs.view.features[name]) for name in signature.read):
        return found
    for maker, places in arrays.groups(made_by):
        known = {path_of(read): read for read in finished.reads.get(maker, ()) if read.kind == "file"}
        known.update(inputs.decoding.files.get(maker, {}).items())
        for call, name in product(calls[places].tolist(), _with_media(inputs, maker)):
            files = inputs.decoding.files_of(name, block.bounds[call : call + 2])
            reads = [known.get(path) or read_media(inputs.view, path) for path in files]
            found.setdefault(call, []).extend(filterfalse(holds, reads) if name in signature.by_content else reads)
    return {call: reads for call, reads in found.items() if reads}


def _with_media(inputs: Inputs, call: int) -> list[str]:
    return [name for name in inputs.read_by(call) if media.holds(inputs.view.features[name])]


def file_named(block: Block, call: int, read: list[str], error: BaseException) -> str | None:
    """The file that a failed row names: in a column of media, or else in a text that the call read."""
    for name in [*read, *block.view.features]:
        if media.holds(block.view.features[name]) and (paths := paths_of(block, name, call)):
            return next((path for path in paths if os.path.basename(path) in str(error)), paths[0])
    texts = [text for name in read for text in _texts(block.arrow(name, call)) if "." in text or os.sep in text]
    blamed = str(getattr(error, "filename", None) or "")
    named = (text for text in texts if os.path.isfile(text) or blamed.endswith(text))
    return next((blamed if blamed.endswith(text) else text for text in named), None)


def _is_text_or_id(kind: pa.DataType) -> bool:
    return arrays.is_text(kind) or bool(pa.types.is_integer(kind))


def _texts(array: pa.Array | pa.ChunkedArray, depth: int = 0) -> Iterator[str]:
    """The strings and ids in a column, which may name files."""
    for chunk in map(arrays.plain, getattr(array, "chunks", [array])):
        if pa.types.is_struct(chunk.type):
            yield from (text for field in chunk.flatten() for text in _texts(field, depth))
        elif arrays.is_list(chunk.type):
            yield from _texts(chunk.flatten(), depth + 1)
        elif arrays.is_text(chunk.type) or (pa.types.is_integer(chunk.type) and (not depth or len(chunk) < 64)):
            yield from (text for value in chunk.to_pylist() for text in texts_in(value))

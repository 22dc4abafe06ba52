"""Works out the digest of a call, from the values in the columns that it read and all else that it could see.

Equal values are equal calls. A `string` counts as a `large_string` does, and decoded media count by their bytes,
wherever those lie. A call that saw a file's name has a signature without `by_content`, which counts the path.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa
from datasets import Audio

from dscache import format1
from dscache.fs.files import digest_json
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.step.sources.media_files import media_digests
from dscache.store.chunks import Chunk
from dscache.store.format import Signature
from dscache.tables import arrays, digests, equal, hf, media
from dscache.tables.view import DatasetView

FRAMES = ("arrow", "pandas", "polars")  # Formats that show a function how values are stored.
NOTHING_READ = Signature((), (), False)


def signatures_in(chunks: list[Chunk]) -> dict[int, Signature]:
    stored = {number: data for chunk in chunks for number, data in chunk.legend["signatures"].items()}
    return {int(number): Signature.from_json(data) for number, data in stored.items()}


def union(signatures: Iterable[Signature]) -> Signature:
    """The signature of a call that has seen all that these have. Media count by content unless one saw their paths."""
    first, *_ = signatures = list(signatures)
    read = {name for it in signatures for name in it.read}
    by_path = {name for it in signatures for name in it.read if name not in it.by_content}
    is_listed = any(it.listed for it in signatures)
    tested = set() if is_listed else {name for it in signatures for name in it.tested} - read
    by_content = tuple(sorted(read - by_path))
    return Signature(tuple(sorted(read)), tuple(sorted(tested)), is_listed, by_content, first.as_audio)


def columns_by_content(chunks: list[Chunk]) -> set[str]:
    signatures = (data for chunk in chunks for data in chunk.legend["signatures"].values())
    return {name for data in signatures if data for name in Signature.from_json(data).by_content}


def hides_names(view: DatasetView, name: str) -> bool:
    """Whether a column's media reach a function decoded, so that it sees their paths only if it asks for them."""
    return view.format["_format_type"] not in FRAMES and equal.is_decoded_media(view.features[name])


def stays_audio(step: MapStep, view: DatasetView, name: str) -> bool:
    """Whether samples that are returned under a column's name are stored as the audio that the column held."""
    keeps_type = step.options.try_original_type or not step.options.batched
    return keeps_type and media.holds(view.features.get(name), lambda leaf: isinstance(leaf, Audio))


def has_large_types(step: MapStep, signature: Signature) -> bool:
    """Whether calls must also be looked up `as_typed`, under which a `large_string` differs from a `string`."""
    return any(_has_large_types(view, signature) for view in step.source.views)


def digest_calls(step: MapStep, signature: Signature, calls: np.ndarray, *, as_typed: bool = False) -> digests.Digests:
    """The digests of calls, given in order of position. Where the signature does not fit a split they are zero."""
    found, start = np.zeros((2, len(calls)), np.uint64), 0
    for block in step.source.blocks(calls, batched=step.stores_batches, names=signature.read):
        if _has_large_types(block.view, signature) if as_typed else _fits(step, block.view, signature):
            everyone = np.arange(len(block))
            found[:, start : start + len(block)] = digest_block(step, block, signature, everyone, as_typed=as_typed)
        start += len(block)
    return found


def _fits(step: MapStep, view: DatasetView, signature: Signature) -> bool:
    return (
        all(name in view.features for name in signature.read)
        and all(hides_names(view, name) for name in signature.by_content)
        and all(stays_audio(step, view, name) for name in signature.as_audio)
    )


def _has_large_types(view: DatasetView, signature: Signature) -> bool:
    if signature.by_content or signature.as_audio or not all(name in view.features for name in signature.read):
        return False
    as_typed, plain = (
        [view.feature_texts[it] for it in signature.read],
        [_feature_text(view, it) for it in signature.read],
    )
    return format1.tells_large_types_apart(as_typed, plain)


def _feature_text(view: DatasetView, name: str) -> str:
    plain = equal.plain_feature(view.features[name])
    is_as_typed = view.format["_format_type"] in FRAMES or plain == view.features[name]
    return view.feature_texts[name] if is_as_typed else hf.dump_feature(plain)


def digest_block(
    step: MapStep, block: Block, signature: Signature, calls: np.ndarray, *, as_typed: bool = False
) -> digests.Digests:
    view = block.view
    header: list[object] = [
        [[name, view.feature_texts[name] if as_typed else _feature_text(view, name)] for name in signature.read],
        [[name, name in view.features] for name in signature.tested],
        list(view.features) if signature.listed else None,
        step.split_seen(view),
    ]
    if signature.as_audio:
        header.append(signature.as_audio)
    state = digests.seeded(digest_json(header), len(calls))
    for name in signature.read:
        for cut, column in block.pieces(name, calls):
            if name in signature.by_content:
                column = _by_content(column, view, name)
            if isinstance(column, pa.ChunkedArray):
                digests.absorb_pieces(state[:, cut], column.chunks)
            else:
                bounds = arrays.running(block.lengths[calls[cut]]) if block.batched else None
                digests.absorb_array(state[:, cut], column, bounds)
    if block.batched:
        digests.absorb(state, block.lengths[calls])
    if step.options.with_indices:
        digests.absorb(state, step.indices(block.starts[calls]))
    return state


def _by_content(column: pa.Array | pa.ChunkedArray, view: DatasetView, name: str) -> pa.Array | pa.ChunkedArray:
    """Replace a column's media by the digests of their bytes. A batch that came in pieces is then joined again."""
    feature, digest_files = view.features[name], partial(media_digests, view)
    if not isinstance(column, pa.ChunkedArray):
        return equal.by_content(column, feature, digest_files)
    pieces = pa.chunked_array([equal.by_content(chunk, feature, digest_files) for chunk in column.chunks])
    return arrays.join(pieces.chunks) if pieces.nbytes <= arrays.JOIN_BYTES else pieces

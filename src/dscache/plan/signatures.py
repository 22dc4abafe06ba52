"""The digest of a call: of the values in the columns that it read, and of all else that it could see."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from dscache.files import digest_json
from dscache.sources.block import Block
from dscache.step import MapStep
from dscache.store.chunks import Chunk
from dscache.store.format import Signature
from dscache.tables import arrays, digests


def signatures_in(chunks: list[Chunk]) -> dict[int, Signature]:
    stored = {number: data for chunk in chunks for number, data in chunk.legend["signatures"].items()}
    return {int(number): Signature.from_json(data) for number, data in stored.items()}


def digest_calls(step: MapStep, signature: Signature, calls: np.ndarray) -> digests.Digests:
    """For calls in order of position. Those on a split that lacks a column get zeros, which match nothing."""
    found, start = np.zeros((2, len(calls)), np.uint64), 0
    for block in step.source.blocks(calls, batched=step.stores_batches, names=signature.read):
        if all(name in block.view.features for name in signature.read):
            found[:, start : start + len(block)] = digest_block(step, block, signature, np.arange(len(block)))
        start += len(block)
    return found


def digest_block(step: MapStep, block: Block, signature: Signature, calls: np.ndarray) -> digests.Digests:
    view = block.view
    header = [
        [[name, view.feature_texts[name]] for name in signature.read],
        [[name, name in view.features] for name in signature.tested],
        list(view.features) if signature.listed else None,
        step.split_seen(view),
    ]
    state = digests.seeded(digest_json(header), len(calls))
    for name in signature.read:
        for cut, column in block.pieces(name, calls):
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

"""Accepted rows under new code that reads more columns: their calls are digested again, so that those columns count."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dscache.keys import Recipe
from dscache.plan import Plan
from dscache.plan.calls import column
from dscache.plan.done import expand
from dscache.plan.signatures import digest_calls, hides_names, signatures_in
from dscache.step import MapStep, column_names
from dscache.store import chunks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, CALLS, DIGESTED_FROM, FACTS, Legend, Signature, short_id

NOTHING_READ = Signature((), (), False)


def union(signatures: Iterable[Signature]) -> Signature:
    """The signature of a call that has seen all that these have. Media count by content unless one saw their paths."""
    first, *_ = signatures = list(signatures)
    read = {name for it in signatures for name in it.read}
    by_path = {name for it in signatures for name in it.read if name not in it.by_content}
    is_listed = any(it.listed for it in signatures)
    tested = set() if is_listed else {name for it in signatures for name in it.tested} - read
    by_content = tuple(sorted(read - by_path))
    return Signature(tuple(sorted(read)), tuple(sorted(tested)), is_listed, by_content, first.as_audio)


def newly_named(step: MapStep, before: Recipe, now: Recipe) -> Signature:
    """The columns that the new code names more often than the old. It may read them only in rows that are not tried."""
    old, new = (
        "\n".join(text for it in r.ingredients for text in (it.text, *it.entries.values())) for r in (before, now)
    )
    patterns = {name: re.compile(rf"""["']{re.escape(name)}["'](?!\s*:)""") for name in column_names(step.source)}
    views = step.source.views
    read = [name for name, it in patterns.items() if len(it.findall(new)) > len(it.findall(old))]
    read = [name for name in read if all(name in view.features for view in views)]
    return Signature(tuple(read), (), False, tuple(it for it in read if all(hides_names(view, it) for view in views)))


def digested_again(step: MapStep, found: Plan, more: Signature, scratch: Version) -> list[Chunk]:
    """The chunks of a plan, in which each call also depends on the columns of `more`.

    A chunk that lacks any is written anew, into `scratch`. Only the calls that today's input has can then be found.
    """
    served = np.concatenate(list(expand(found.done, found.chunks)))
    return [
        _with_columns(step, chunk, served[served["chunk"] == number], more, scratch)
        for number, chunk in enumerate(found.chunks)
    ]


def _with_columns(step: MapStep, chunk: Chunk, served: np.ndarray, more: Signature, scratch: Version) -> Chunk:
    stored = signatures_in([chunk])
    wider = {number: union([signature, more]) for number, signature in stored.items()}
    if wider == stored:
        return chunk
    served = served[np.sort(np.unique(served["call"], return_index=True)[1])]
    old_ids = column(chunk, "signature")
    digests, ids = np.zeros((2, len(old_ids)), np.uint64), old_ids.copy()
    for number, signature in wider.items():
        own = served[old_ids[served["call"]] == number]
        digests[:, own["call"]] = digest_calls(step, signature, np.stack([own["start"], own["stop"]], 1))
        ids[old_ids == number] = short_id(signature.to_json())
    columns = dict(zip(CALLS.names, chunk.columns_of_calls(*CALLS.names)))
    calls = pa.record_batch(list((columns | {"low": digests[0], "high": digests[1], "signature": ids}).values()), CALLS)
    legend: Legend = {
        **chunk.legend,
        "signatures": {str(short_id(signature.to_json())): signature.to_json() for signature in wider.values()},
        FACTS: {name: fact for name, fact in chunk.facts.items() if name != AS_ROWS} | {DIGESTED_FROM: chunk.checksum},
    }
    content = replace(chunk.content(), calls=calls, legend=legend, rows=None, marks=None)
    return chunks.write_chunk(scratch, chunk.run, [content], chunk.reads)

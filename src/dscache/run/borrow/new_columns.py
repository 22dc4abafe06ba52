"""Makes accepted rows depend on what only the new code reads: more columns, files and variables."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dscache.keys import Recipe
from dscache.observe.reads import Read, probe, read_file
from dscache.plan import Plan
from dscache.plan.calls import column
from dscache.plan.done import expand
from dscache.plan.signatures import NOTHING_READ, digest_calls, hides_names, signatures_in, union
from dscache.step import MapStep, Step, column_names
from dscache.store import chunks
from dscache.store.cache import Version
from dscache.store.chunks import Chunk
from dscache.store.format import AS_ROWS, CALLS, DIGESTED_FROM, FACTS, Legend, Signature, short_id

_QUOTED = re.compile(r"""["']([^"'\n\0]{1,255})["']""")


def with_new_columns(
    step: Step, found: Plan, newly_read: Signature, recipes: tuple[Recipe, Recipe], scratch: Version
) -> list[Chunk]:
    """The chunks of a plan, in which each call also depends on the columns that only the new code reads.

    A chunk that lacks any is written anew, into `scratch`. Only the calls that today's input has can then be found.
    """
    if not isinstance(step, MapStep) or (more := union([newly_read, _newly_named(step, *recipes)])) == NOTHING_READ:
        return found.chunks
    served = np.concatenate(list(expand(found.done, found.chunks)))
    return [
        _with_columns(step, chunk, served[served["chunk"] == number], more, scratch)
        for number, chunk in enumerate(found.chunks)
    ]


def _newly_named(step: MapStep, before: Recipe, now: Recipe) -> Signature:
    """The columns that the new code names more often than the old. It may read them only in rows that are not tried."""
    old, new = _text_of(before), _text_of(now)
    patterns = {name: re.compile(rf"""["']{re.escape(name)}["'](?!\s*:)""") for name in column_names(step.source)}
    views = step.source.views
    read = [name for name, it in patterns.items() if len(it.findall(new)) > len(it.findall(old))]
    read = [name for name in read if all(name in view.features for view in views)]
    return Signature(tuple(read), (), False, tuple(it for it in read if all(hides_names(view, it) for view in views)))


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
    content = replace(chunk.content(), calls=calls, legend=legend, rows=None, tags=None)
    return chunks.write_chunk(scratch, chunk.run, [content], chunk.reads)


def newly_named_reads(before: Recipe, now: Recipe, ignore: Collection[str]) -> Iterator[Read]:
    """The files and variables that only the new code names. It may read them only in rows that are not tried."""
    old, new = _text_of(before), _text_of(now)
    for text in sorted(set(_QUOTED.findall(new)).difference(_QUOTED.findall(old), ignore)):
        if re.search(rf"(environ|getenv)\W*(get\W*)?{re.escape(text)}", new):
            yield probe("env", text)
        elif os.path.isfile(text) and not re.search(rf"{re.escape(text)}\W+[aw]b?\W", new):  # Not one that it writes.
            yield read_file(text)


def _text_of(recipe: Recipe) -> str:
    """The source and the values in a recipe."""
    return "\n".join(text for part in recipe.ingredients for text in (part.text, *part.entries.values()))

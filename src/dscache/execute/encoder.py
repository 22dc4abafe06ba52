"""Turns finished calls into the content of a chunk, and raises or records the errors of those that failed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np
import pyarrow as pa

from dscache import errors
from dscache.display.secrets import error_text
from dscache.errors import BadType, BadValue, DscacheError
from dscache.execute import decoding, outputs, per_row, variants
from dscache.execute.arguments import Inputs
from dscache.execute.call import Finished
from dscache.execute.call_reads import CallReads, Reads, file_named, media_reads
from dscache.execute.chunker import Chunker
from dscache.execute.outputs import Group, grouped
from dscache.execute.retries import PausedTooLong
from dscache.plan.row_tags import tags_column
from dscache.plan.signatures import digest_block, stays_audio
from dscache.step import MapStep
from dscache.step.sources.block import Block
from dscache.store.chunks import Content
from dscache.store.format import ALONE, CALLS, FACTS, HALVED, ROWS, Legend, short_id
from dscache.tables import arrays, audio, encode, hf

MOST_REFUSED = 32  # Outputs that cannot be stored are sought by halving. After this many, the rest are given up.


@dataclass
class _Encoding:
    """Some finished calls that are being encoded, with their reads and the outputs that could not be stored."""

    finished: Finished
    reads: Reads
    accesses: int  # The value of `name_accesses()`. Storing an image as its path counts as an access too.
    as_audio: tuple[str, ...] = ()  # The columns of the current group that are stored as WAV.
    bytes: int = 0
    refused: list[tuple[int, DscacheError]] = field(default_factory=list)


class Encoder:
    """Converts finished calls to Arrow, and gives each the digest by which a later run finds it."""

    def __init__(self, step: MapStep, chunker: Chunker) -> None:
        self._step, self._options, self._chunker = step, step.options, chunker
        self._call_reads, self._modes = CallReads(step, chunker), set[str]()
        self.halves: list[Block] = []  # The halves of failed batches, which are still to be called under "skip".

    def encode(self, finished: Finished) -> int:
        """Hand the calls to the chunker, and return the bytes of their outputs."""
        inputs, calls = finished.inputs, np.asarray(finished.calls, np.int64)
        encoding = _Encoding(finished, self._call_reads.of_calls(finished), decoding.name_accesses())
        if len(calls):
            self._keep(encoding, calls, finished.outputs)
        for call, error in encoding.refused[:1]:
            raise errors.with_place(error, self._place(inputs.block, call))
        outputs.refuse_some_none(self._modes)
        for call, caught in finished.errors.items():
            self._set_aside(encoding, call, caught)
        inputs.release(chain(map(int, calls), finished.errors))
        return encoding.bytes

    def _place(self, block: Block, call: int) -> str:
        positions = block.rows_of(call) + block.offset
        first = int(positions.min())
        if arrays.is_run(positions):
            return self._step.source.place(first, first + len(positions))
        return f"a batch of {len(positions)} rows, from {self._step.source.place(first, first + 1)} on"

    def _set_aside(self, encoding: _Encoding, call: int, error: BaseException) -> None:
        inputs, block = encoding.finished.inputs, encoding.finished.inputs.block
        if not isinstance(error, Exception) or isinstance(error, PausedTooLong):
            raise error
        path = file_named(block, call, inputs.read_by(call), error) if block.lengths[call] == 1 else None
        if self._options.on_error == "raise":
            errors.mark_as_functions(error)
            raise errors.with_place(error, self._place(block, call) + _hint(inputs, call, error, path))
        if block.lengths[call] == 1:
            self._chunker.fail(self._step.failure(int(block.starts[call]) + block.offset, error_text(error), path))
            return
        self.halves.append(block.halved([call]))
        if not self._step.per_row:
            calls = np.array([call])
            encoding.as_audio = ()
            table, legend = self._calls(encoding, calls, block, calls, np.array([HALVED]), encoding.reads)
            self._chunker.add(Content(table, [], {**legend, "variants": {}}, 0.0), 0)

    def _keep(self, encoding: _Encoding, calls: np.ndarray, outputs: list[object]) -> None:
        """Store the outputs of some calls. One that cannot be stored is found by halving, and the others kept."""
        kept: list[np.ndarray] = []
        try:
            for group in list(grouped(encoding.finished.inputs, calls, outputs, self._options)):
                for small, weights in _cut(group):
                    self._add(encoding, small, weights)
                    kept.append(small.calls)
        except (BadType, BadValue) as error:
            if len(calls) == 1:
                encoding.refused.append((int(calls[0]), error))
                return
            left = np.flatnonzero(~np.isin(calls, np.concatenate([calls[:0], *kept])))
            for half in np.array_split(left, [len(left) // 2]):
                if len(half) and len(encoding.refused) < MOST_REFUSED:
                    self._keep(encoding, calls[half], [outputs[place] for place in half])

    def _add(self, encoding: _Encoding, group: Group, weights: np.ndarray) -> None:
        finished, block, made = encoding.finished, encoding.finished.inputs.block, group.calls
        self._refuse_columns(block, group)
        seconds, rows = finished.seconds * len(made) / len(finished.calls), None
        if self._step.per_row:
            group = per_row.by_row(self._step, block, group)
        sounds = self._sounds(block, group)
        builder = variants.VariantBuilder(self._options.features or sounds, use_json=self._options.use_json)
        batches = builder.batches(group.shape, group.columns, weights)
        encoding.accesses, encoding.as_audio = decoding.name_accesses(), tuple(sounds)
        if self._step.per_row:
            table, legend = self._row_calls(encoding, made, group)
        else:
            self._call_reads.add_returned(group, finished.reads, encoding.reads)
            table, legend = self._calls(encoding, made, block, made, group.counts, encoding.reads)
            rows = self._batch_rows(encoding, group, seconds) if block.batched else None
        content = Content(table, batches, {**builder.legend, **legend}, seconds, builder.use_json, rows)
        if self._chunker.run.is_refresh:
            content = replace(content, tags=tags_column(block.view, table["start"].to_numpy() - block.offset))
        self._chunker.add(content, int(block.lengths[made].sum()))
        self._modes.add(group.shape.mode)
        encoding.bytes += int(weights.sum())

    def _sounds(self, block: Block, group: Group) -> dict[str, hf.Feature]:
        """The audio columns that were overwritten with samples. Storing them as WAV now saves a second copy."""
        view, names = block.view, () if self._options.features else group.columns
        overwritten = {name: view.features[name] for name in names if stays_audio(self._step, view, name)}
        return {
            name: feature for name, feature in overwritten.items() if audio.are_samples(group.columns[name], feature)
        }

    def _refuse_columns(self, block: Block, group: Group) -> None:
        columns = group.shape.columns(block.view.features, self._options.remove_columns)
        encode.refuse_other_columns(columns, self._options.features)
        for place in np.flatnonzero(group.counts != block.lengths[group.calls])[:1]:
            outputs.refuse_uneven(columns, block.lengths[group.calls[place]], group.counts[place])

    def _row_calls(self, encoding: _Encoding, batches: np.ndarray, rows: Group) -> tuple[pa.RecordBatch, Legend]:
        finished, block = encoding.finished, encoding.finished.inputs.block
        made_by = np.repeat(batches, block.lengths[batches])
        reads = self._call_reads.of_rows(finished, [call for call in batches.tolist() if call in encoding.reads])
        self._call_reads.add_returned(rows, finished.reads, reads, made_by)
        table, legend = self._calls(encoding, made_by, block.by_row, rows.calls, rows.counts, reads)
        return table, {**legend, FACTS: {ALONE: True}} if self._step.alone else legend

    def _batch_rows(self, encoding: _Encoding, group: Group, seconds: float) -> pa.Array | None:
        """Digest each row of some batches for a later `per_row`. None if that costs more than it would save."""
        block = encoding.finished.inputs.block
        lengths = block.lengths[group.calls]
        if (group.counts != lengths).any() or not per_row.are_worth_keeping(self._step, int(lengths.sum()), seconds):
            return None
        rows = replace(group, calls=block.places_of(group.calls), counts=np.ones(lengths.sum(), np.int64))
        table, _ = self._row_calls(encoding, group.calls, rows)
        fields = list(ROWS.type.value_type)
        values = pa.StructArray.from_arrays([table[field.name] for field in fields], fields=fields)
        return pa.LargeListArray.from_arrays(arrays.running(lengths), values)

    def _calls(
        self,
        encoding: _Encoding,
        made_by: np.ndarray,
        block: Block,
        calls: np.ndarray,
        counts: np.ndarray,
        reads: Reads,
    ) -> tuple[pa.RecordBatch, Legend]:
        """Build the stored table of some calls, and its legend. `made_by` has the real call behind each."""
        digests, ids = np.empty((2, len(calls)), np.uint64), np.empty(len(calls), np.int64)
        signatures: dict[str, object] = {}
        media: Reads = {}
        for seen, some in encoding.finished.inputs.signatures(made_by, encoding.accesses):
            signature = replace(seen, as_audio=encoding.as_audio)
            places = slice(None) if len(some) == len(calls) else some
            digests[:, places] = digest_block(self._step, block, signature, calls[places])
            media |= media_reads(encoding.finished, made_by[places], block, calls[places], signature)
            ids[places] = number = short_id(signature.to_json())
            signatures[str(number)] = signature.to_json()
        own = pa.nulls(len(calls), pa.large_string())
        if reads or media:
            own = self._chunker.own_reads([[*media.get(call, ()), *reads.get(call, ())] for call in calls.tolist()])
        columns = [*digests, block.starts[calls] + block.offset, block.lengths[calls], counts, ids, own]
        return pa.record_batch(columns, schema=CALLS), {"signatures": signatures}


def _hint(inputs: Inputs, call: int, error: Exception, path: str | None) -> str:
    name = error.args[0] if isinstance(error, KeyError) and error.args else None
    if isinstance(name, str) and name not in inputs.view.features and name in inputs.asked.get(call, ()):
        return f", which has the columns {list(inputs.view.features)}"
    return f", which names {path}" if path and path not in str(error) else ""


def _cut(group: Group) -> Iterator[tuple[Group, np.ndarray]]:
    """Split a group into runs of calls small enough to convert together, each with the bytes of its rows."""
    bounds = arrays.running(group.counts)
    weights = variants.weights(group.columns, int(bounds[-1]))
    if weights.sum() <= arrays.BLOCK_BYTES:
        yield group, weights
        return
    for cut in arrays.cuts(np.diff(arrays.running(weights)[bounds]), most=len(group.calls)):
        rows = slice(int(bounds[cut.start]), int(bounds[cut.stop]))
        columns = {name: values[rows] for name, values in group.columns.items()}
        yield Group(group.shape, group.calls[cut], group.counts[cut], columns), weights[rows]

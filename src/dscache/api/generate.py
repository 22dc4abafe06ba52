"""`from_generator`: a step whose calls are the parts of a generator."""

from __future__ import annotations

import os
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset, Split

from dscache import keys, scope
from dscache import options as opts
from dscache.code.secrets import error_text
from dscache.engine import run
from dscache.engine.assemble import Assembler
from dscache.engine.job import Desk
from dscache.engine.layout import Layout, build
from dscache.engine.outputs import SET
from dscache.engine.pack import Packer
from dscache.engine.plan import Calls, Done, Plan
from dscache.engine.settle import with_place
from dscache.engine.shapes import Entry, Shape
from dscache.engine.step import describe
from dscache.errors import BadType, BadValue
from dscache.files import digest_json
from dscache.observe.credit import ReadCredit, sample_texts, texts_in
from dscache.observe.hooks import observe
from dscache.observe.reads import Read
from dscache.options import Options
from dscache.report import Failure
from dscache.store.cache import Version
from dscache.store.chunks import CALLS, Chunk, Content
from dscache.tables import digests, hf
from dscache.tables.buffers import Buffer, conformed, fill

_OWN = opts.CONTROLS - {"retries", "max_concurrency"}
_STOCK = {"features", "keep_in_memory", "num_proc", "writer_batch_size", "on_mixed_types"}
_BUILDER = {"config_name", "dataset_name", "hash", "base_path", "token", "repo_id", "data_dir", "storage_options"}
_BUILDER |= {"info", "version", "description", "data_files"}


def from_generator(
    generator: Callable[..., Iterable[Mapping[str, Any]]],
    *,
    gen_kwargs: Mapping[str, Any] | None = None,
    split: Any = Split.TRAIN,
    fingerprint: str | None = None,
    **options: Any,
) -> Dataset:
    """`Dataset.from_generator`, keyed by the generator's code and by the files that it reads.

    >>> def lines(files):
    ...     for file in files:
    ...         yield from ({"text": line} for line in open(file))
    >>> dataset = from_generator(lines, gen_kwargs={"files": ["a.txt", "b.txt"]})

    Lists in `gen_kwargs` split it into parts, and each part is cached on its own. With `fingerprint=`, nothing that
    the generator reaches or reads is hashed. It takes the options of `cached_map` too.
    """
    if opts.disabled():
        stock = {name: value for name, value in options.items() if name not in _OWN - {"cache_dir"}}
        named = {"fingerprint": fingerprint} if fingerprint else {}
        return Dataset.from_generator(generator, gen_kwargs=gen_kwargs, split=split, **stock, **named)
    if not callable(generator):
        raise BadType(
            f"from_generator needs a function that yields rows, not {type(generator).__name__}. Pass the function "
            "itself, with its arguments in gen_kwargs=, or give the rows to dscache.save_to_disk."
        )
    if not isinstance(gen_kwargs, Mapping | None):
        raise BadType(f"gen_kwargs must be a dict, not {type(gen_kwargs).__name__}.")
    parsed = opts.parse(scope.with_cell(options), _OWN | _STOCK | _BUILDER, "from_generator")
    parsed, kwargs = replace(parsed, new_fingerprint=fingerprint), dict(gen_kwargs or {})
    parts = [_digest(part, number, parsed) for number, part in enumerate(_parts(kwargs))]
    info = options.get("info")
    parsed = replace(parsed, features=parsed.features or getattr(info, "features", None))
    dataset = run.run(Generation(generator, parsed, kwargs, parts, split))[0]
    if info is not None:
        dataset.info.update(replace(info, features=None))
    return dataset


def _parts(kwargs: dict[str, Any]) -> list[dict[str, Any]]:
    lists = {name: value for name, value in kwargs.items() if isinstance(value, list)}
    if len(lengths := set(map(len, lists.values()))) > 1:
        found = ", ".join(f"{name!r} has {len(value)}" for name, value in lists.items())
        raise BadValue(
            f"The lists in gen_kwargs split the generator into parts, so they need one length, but {found}. "
            "Pass a tuple for one that is not to be split."
        )
    return [_part(kwargs, number) for number in range(max(max(lengths, default=0), 1))]


def _part(kwargs: dict[str, Any], number: int) -> dict[str, Any]:
    return {name: value[number : number + 1] for name, value in kwargs.items() if isinstance(value, list)}


def _digest(part: dict[str, Any], number: int, options: Options) -> str:
    if _is_plain(part):
        return digest_json(repr(part))
    if options.new_fingerprint:
        return digest_json(number)
    return describe(None, {"gen_kwargs": part}, replace(options, depends_on=())).recipe.key


def _is_plain(value: Any) -> bool:
    """Its `repr` says all about it, and is much quicker to hash when there are many parts."""
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or type(value) in (str, int, float, bool) or isinstance(value, Path)


@dataclass(frozen=True)
class Generation:
    """A part is stored as several calls, one for each buffer of rows, and counts only once its last is there."""

    function: Any
    options: Options
    kwargs: dict[str, Any]
    parts: list[str]
    split: Any

    rows = None

    @property
    def identity(self) -> str:
        return digest_json(self.parts)

    @property
    def arrangement(self) -> object:
        return [self.options.writer_batch_size, self.options.use_json]

    @property
    def columns(self) -> list[str]:
        return []

    @property
    def fingerprints(self) -> list[str]:
        return []

    def describe(self) -> keys.Capture:
        whole = {name: value for name, value in self.kwargs.items() if not isinstance(value, list)}
        features = {name: hf.dump_feature(feature) for name, feature in (self.options.features or {}).items()}
        parts = {"generator": True, "gen_kwargs": whole, "features": features}
        return describe(self.function, {name: value for name, value in parts.items() if value}, self.options)

    def ledger(self, capture: keys.Capture) -> ReadCredit:
        return ReadCredit(
            capture.reads,
            shares=not self.options.new_fingerprint,
            remembers=capture.has_caches or bool(self.options.ignore),
            by_folder=True,
        )

    def plan(self, chunks: list[Chunk]) -> Plan:
        calls = Calls([chunk for chunk in chunks if chunk.use_json in (None, self.options.use_json)])
        done, places, missing = self._find(calls, np.arange(len(self.parts)), check=True)
        reads = calls.reads_of(places)
        return Plan(calls.chunks, done, np.stack([missing, missing + 1], 1), reads, calls.lost(reads))

    def adopt(self, plan: Plan, chunks: list[Chunk]) -> Plan:
        calls, wanted = Calls(chunks), np.setdiff1d(np.arange(len(self.parts)), plan.done["start"])
        return plan.adding(calls, self._find(calls, wanted, check=False)[0])

    def _find(self, calls: Calls, wanted: np.ndarray, *, check: bool) -> tuple[Done, np.ndarray, np.ndarray]:
        """The stored calls of the wanted parts, their places, and the parts that are missing."""
        attempts: defaultdict[int, dict[int, int]] = defaultdict(dict)
        numbers, counts = calls["signature"], calls["length"]
        for place, (attempt, sequence) in enumerate(zip(numbers.tolist(), calls["start"].tolist())):
            attempts[attempt][sequence] = place
        whole = [found for found in attempts.values() if counts[found[max(found)]] == len(found)]
        lasts, stored = (
            np.array([found[max(found)] for found in whole], np.int64),
            np.stack([calls["low"], calls["high"]]),
        )
        ours = np.concatenate([digests.seeded(self.parts[part], 1) for part in wanted] or [stored[:, :0]], axis=1)
        valid = np.flatnonzero(np.isin(stored[0, lasts], ours[0]))
        valid = valid[calls.holding(lasts[valid])] if check else valid
        matched = digests.match(ours, valid, *stored[:, lasts])
        members = [sorted(whole[number].items()) for number in matched[matched >= 0]]
        places = np.array([place for found in members for _, place in found], np.int64)
        starts = np.repeat(wanted[matched >= 0], [len(found) for found in members])
        return calls.done(places, starts, starts + 1), places, wanted[matched < 0]

    def perform(self, spans: np.ndarray, desk: Desk) -> None:
        for part in spans[:, 0].tolist():
            _Attempt(self, part, desk).run()

    def count(self, done: Done) -> int:
        return int(done["outputs"].sum())

    def place(self, start: int, stop: int) -> str:
        return f"part {start}" + f" to part {stop - 1}" * (stop - start > 1)

    def failure(self, position: int, error: str) -> Failure:
        return Failure(position, f"{error} (the whole of part {position})")

    def assemble(self, plan: Plan, version: Version) -> Layout:
        layout = Layout()
        layout.tables.append(Assembler(layout, version, self.options, None).mapped(plan.chunks, plan.done))
        return layout

    def load(self, layout: Layout) -> list[Any]:
        return [build(layout, table, None, self.split and Split(str(self.split))) for table in layout.tables if table]


class _Attempt:
    """One go at one part."""

    def __init__(self, work: Generation, part: int, desk: Desk) -> None:
        self._work, self._part, self._desk = work, part, desk
        self._number, self._sequence, self._rows = uuid.uuid4().int >> 66, 0, 0
        self._reads: dict[Read, None] = {}
        self._made: list[str] = []

    def _generate(self) -> Iterator[Any]:
        rows = self._work.function(**{**self._work.kwargs, **_part(self._work.kwargs, self._part)})
        if not isinstance(rows, Iterable) or isinstance(rows, Mapping):
            raise BadType(f"The generator returned {type(rows).__name__}. It must yield rows, as a plain `def`.")
        features = self._work.options.features
        for row in rows:
            row = conformed(row, features) if features else row
            self._rows += 1
            yield row

    def run(self) -> None:
        rows, going = self._generate(), True
        while going:
            try:
                buffer, seconds = self._next(rows)
            except Exception as error:
                self._credit()
                if self._work.options.on_error == "raise":
                    with_place(error, f"row {self._rows}" + f" of part {self._part}" * (len(self._work.parts) > 1))
                    raise
                return self._desk.fail(self._part, error_text(error))
            going = self._add(buffer, seconds)
            self._desk.tick()
        return None

    def _next(self, rows: Iterator[Any]) -> tuple[Buffer, float]:
        started, desk = time.perf_counter(), self._desk
        with observe(self._work.options.ignore) as reads:
            try:
                with desk.interrupts.allowed():
                    return fill(rows, self._rows), time.perf_counter() - started
            finally:
                self._reads.update(dict.fromkeys(reads))

    def _credit(self) -> list[Read]:
        ledger, part = self._desk.ledger, _part(self._work.kwargs, self._part)
        if not ledger.shares:
            return []
        values = [(name, text) for name, value in part.items() for text in texts_in(value)]
        return ledger.credit(self._reads, values) + ledger.returned(self._made, self._reads)

    def _add(self, buffer: Buffer, seconds: float) -> bool:
        """False after the last buffer, which is empty."""
        options, count = self._work.options, len(buffer.weights)
        if any(read.kind == "written" for read in self._reads):
            self._made += [text for text in texts_in(buffer.columns, numbers=False) if os.path.exists(text)]
        for values in buffer.columns.values():
            self._desk.ledger.note_place(sample_texts(values))
        packer = Packer(options.features, use_json=options.use_json)
        shape = Shape("replace", tuple(Entry(name, SET, True) for name in buffer.columns))
        batches = packer.batches(shape, buffer.columns, buffer.weights)
        self._sequence += 1
        facts = [self._sequence, 0 if count else self._sequence, count, self._number]
        columns = [*digests.seeded(self._work.parts[self._part], 1), *(np.array([fact]) for fact in facts)]
        call = pa.record_batch([*columns, self._desk.own_reads([[] if count else self._credit()])], schema=CALLS)
        self._desk.add(Content(call, batches, packer.legend, seconds, packer.use_json), count)
        return bool(count)

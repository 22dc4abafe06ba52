"""What went into a run and what came out, by which the panel links it to other runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from datasets import Dataset, DatasetDict

from dscache.progress import Run
from dscache.tables import hf


def with_ends(run: Run, read: Sequence[object], made: Sequence[object]) -> Run:
    """Only datasets count. The run holds none of them, so their files can still be removed."""
    inputs, outputs = _splits(read), _splits(made)
    return replace(
        run,
        inputs=tuple(map(hf.fingerprint_of, inputs)),
        outputs=tuple(map(hf.fingerprint_of, outputs)),
        rows_in=sum(map(len, inputs)) if inputs else None,
        rows_out=sum(map(len, outputs)) if outputs else None,
        input_files=_files(inputs),
        output_files=_files(outputs),
        input_columns=_columns(inputs),
        new_columns=_columns(outputs) - _columns(inputs),
    )


def _splits(values: Sequence[object]) -> list[Dataset]:
    splits = (split for value in values for split in (value.values() if isinstance(value, DatasetDict) else [value]))
    return [split for split in splits if isinstance(split, Dataset)]


def _columns(splits: Sequence[Dataset]) -> frozenset[str]:
    return frozenset(name for split in splits for name in split.info.features)


def _files(splits: Sequence[Dataset]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(path for split in splits for path in hf.files_of(split)))

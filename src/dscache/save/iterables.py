"""The rows of an `IterableDataset`: those that iterating it gives, but with media and JSON as they are stored."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from datasets import IterableDataset

from dscache.code.secrets import error_text
from dscache.errors import BadValue, DscacheError
from dscache.save.problems import FILES_NAMED, Problem, shown
from dscache.save.records import Features
from dscache.tables import hf, media, widen

_CANNOT_GO_ON = (
    'on_error="skip" cannot help here, since a stream ends at an error in its own code. If a function fails on some '
    'rows, save the stream without it, then apply it with dscache.cached_map(saved, function, on_error="skip").'
)


def stored_rows(rows: Any, skip: Callable[[Problem], None] | None) -> Iterable[Mapping[str, Any]]:
    if not isinstance(rows, IterableDataset):
        return rows  # type: ignore[no-any-return]
    stream, features = rows.with_format(None), dict(rows.features or {})
    texts: Features = {}
    # Decoding only to encode again would cost images their quality, and numbers in JSON their last digits.
    if media.holds(features, _is_decoded) and hf.decodes_last(stream):
        stream = stream.decode(False)
        texts = {name: feature for name, feature in features.items() if media.holds(feature, _is_decoded_json)}
    hf.carry_position(rows, stream)
    found = _skipping(stream, skip) if skip else iter(stream)
    return _parsed(found, texts) if texts else found


def _is_decoded(feature: hf.Feature) -> bool:
    return bool(getattr(feature, "decode", False))


def _is_decoded_json(feature: hf.Feature) -> bool:
    return widen.is_json(feature) and feature.decode


def _parsed(rows: Iterator[Mapping[str, Any]], features: Features) -> Iterator[Mapping[str, Any]]:
    for row in rows:
        yield {**row, **{name: widen.parse_json(row[name], feature) for name, feature in features.items()}}


def _skipping(stream: IterableDataset, skip: Callable[[Problem], None]) -> Iterator[Mapping[str, Any]]:
    def on_error(number: int, row: Any, error: Exception) -> None:
        paths = list(_paths_in(row))
        subject = " or ".join(map(shown, paths[:FILES_NAMED])) or "its media"
        skip(Problem(number, f"{subject} does not decode ({error_text(error)})", next(iter(paths), None), BadValue))

    try:
        yield from hf.iterate_past_decoding_errors(stream, on_error)
    except DscacheError:
        raise
    except Exception as error:
        error.__notes__ = [*getattr(error, "__notes__", ()), _CANNOT_GO_ON]  # type: ignore[attr-defined, unused-ignore]
        raise


def _paths_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping) and "bytes" in value and isinstance(value.get("path"), str):
        yield value["path"]
    elif isinstance(value, Mapping | list):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)

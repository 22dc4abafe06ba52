"""Finished calls as ranges, so that a plan's size follows how its calls are scattered and not how many they are.

A range stands for calls of one `size` that follow each other both in the input and in a chunk.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from dscache.store.chunks import Chunk
from dscache.store.format import StoredPlan
from dscache.tables import arrays, spool

Done = np.ndarray
DONE = np.dtype(
    [
        ("start", "i8"),  # The input positions.
        ("stop", "i8"),
        ("size", "i4"),  # The input rows of each call.
        ("chunk", "i4"),
        ("call", "i4"),  # The number of the first call in the chunk.
        ("first", "i4"),  # The first output row in the chunk.
        ("outputs", "i4"),  # The output rows of all the calls.
        ("is_even", "?"),  # Each call has an output row for each input row.
    ]
)
_NAMES = DONE.names or ()
NOTHING: Done = np.empty(0, DONE)
Fields = dict[str, np.ndarray]  # The same with an array for each field, which is several times as quick to work on.


def one_each(starts: np.ndarray, stops: np.ndarray, stored: np.ndarray) -> Done:
    """Make a range for each call. `stored` has the `chunk`, `call`, `first` and `outputs` of each."""
    return _records(fields_of(starts, stops, stored), slice(None))


def fields_of(starts: np.ndarray, stops: np.ndarray, stored: np.ndarray | Fields) -> Fields:
    """The fields of a range for each call, as separate arrays that `collapse` can join quickly."""
    sizes = stops - starts
    fields = {name: stored[name] for name in ("chunk", "call", "first", "outputs")}
    return {**fields, "start": starts, "stop": stops, "size": sizes, "is_even": stored["outputs"] == sizes}


def _records(calls: Done | Fields, chosen: np.ndarray | slice) -> Done:
    done = np.empty(len(calls["start"][chosen]), DONE)
    for name in _NAMES:
        done[name] = calls[name][chosen]
    return done


def count_calls(done: Done) -> np.ndarray:
    return np.asarray((done["stop"] - done["start"]) // done["size"])


def collapse(calls: Done | Fields, borders: np.ndarray | None = None, *, only_even: bool = False) -> Done:
    """Join single calls into ranges. None crosses `borders`, the positions at which splits start."""
    if not (count := len(calls["start"])):
        return NOTHING
    before, after = ({name: calls[name][cut] for name in _NAMES} for cut in (slice(-1), slice(1, None)))
    goes_on = (after["start"] == before["stop"]) & (after["size"] == before["size"])
    goes_on &= (after["chunk"] == before["chunk"]) & (after["call"] == before["call"] + 1)
    if borders is not None and len(borders) > 2:
        goes_on &= ~np.isin(after["start"], borders)
    if only_even:
        goes_on &= after["is_even"] & before["is_even"]
    firsts = np.flatnonzero(np.append(True, ~goes_on))
    done = _records(calls, firsts)
    done["stop"] = calls["stop"][np.append(firsts[1:], count) - 1]
    done["outputs"] = np.add.reduceat(calls["outputs"], firsts)
    done["is_even"] = np.logical_and.reduceat(calls["is_even"], firsts)
    return done


def expand(done: Done, chunks: list[Chunk]) -> Iterator[Done]:
    """Split ranges into one for each call, a window at a time."""
    for some in spool.windows(done):
        for cut in arrays.cuts(count_calls(some), arrays.WINDOW, arrays.WINDOW):
            yield _single_calls(some[cut], chunks)


def _single_calls(done: Done, chunks: list[Chunk]) -> Done:
    counts = count_calls(done)
    edges, owners = arrays.running(counts), np.repeat(np.arange(len(done)), counts)
    numbers, calls = np.arange(len(owners)) - edges[owners], done.take(owners)
    calls["start"] += numbers * calls["size"]
    calls["stop"] = calls["start"] + calls["size"]
    calls["call"] += numbers
    np.copyto(calls["outputs"], calls["size"], where=calls["is_even"])
    uneven = np.flatnonzero((~done["is_even"] & (counts > 1))[owners])
    for number, members in arrays.groups(calls["chunk"][uneven]):
        calls["outputs"][uneven[members]] = chunks[number].calls("outputs").to_numpy()[calls["call"][uneven[members]]]
    outputs_before = arrays.running(calls["outputs"])
    calls["first"] += outputs_before[:-1] - outputs_before[edges[owners]]
    calls["is_even"] = calls["outputs"] == calls["size"]
    return calls


def by_position(pieces: Iterable[tuple[int, np.ndarray]]) -> Iterator[np.ndarray]:
    """Sort a stream of records by `start`. Each piece comes with a bound below which no later record starts."""
    held: list[np.ndarray] = []
    for bound, piece in pieces:
        if held:
            records = _in_order(held)
            ready = int(np.searchsorted(records["start"], bound))
            yield records[:ready]
            held = [records[ready:]]
        held.append(piece)
    if held:
        yield _in_order(held)


def _in_order(pieces: list[np.ndarray]) -> np.ndarray:
    records = spool.joined(pieces, pieces[0].dtype)
    starts = records["start"]
    return records if (starts[1:] >= starts[:-1]).all() else records.take(np.argsort(starts, kind="stable"))


def merge(parts: Iterable[Done], chunks: list[Chunk]) -> Done:
    """Merge several lists of ranges, each in order of position, into one in that order."""
    pieces = [(int(piece["start"][0]), piece) for part in parts for piece in spool.windows(part)]
    return spool_done(by_position(sorted(pieces, key=lambda piece: piece[0])), chunks)


def spool_done(pieces: Iterable[Done], chunks: list[Chunk]) -> Done:
    return spool.spooled(pieces, DONE, chunks[0].folder if chunks else None)


def restored(stored: StoredPlan, chunks: list[Chunk]) -> Done | None:
    """The ranges of a stored plan, with the numbers that their chunks have in `chunks`. None if one is gone."""
    numbers = {chunk.stem: number for number, chunk in enumerate(chunks)}
    done = np.array(list(map(tuple, stored.ranges or ())), DONE)
    done["chunk"] = np.array([numbers.get(stem, -1) for stem in stored.chunks], np.int32)[done["chunk"]]
    return None if (done["chunk"] < 0).any() else done


def until(done: Done, position: int, chunks: list[Chunk]) -> Done:
    """The calls whose rows all lie before a position."""
    count = arrays.count_below(done["stop"], position + 1)
    if count == len(done) or done["start"][count] + done["size"][count] > position:
        return done[:count]
    (calls,) = expand(done[count : count + 1], chunks)
    return merge([done[:count], collapse(calls[calls["stop"] <= position])], chunks)

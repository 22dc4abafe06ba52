"""Fetches outlines of the remote's versions: their facts, manifests and calls, without any outputs.

An outline is enough to plan a step and to explain a miss. It lies in a temporary folder that is laid out as a cache,
so the code that reads a cache can read it, and later steps of this process need not ask for the same chunks again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial

import pyarrow as pa
import xxhash

from dscache.fs.files import digest_json, parse_json, scratch_folder, write_bytes, write_json, write_sealed, writing
from dscache.keys import Recipe
from dscache.store import format
from dscache.store.cache import Cache, Version
from dscache.store.chunks import Chunk, read_chunk
from dscache.store.format import CALLS, IMPORTS, MALFORMED, TRANSIT, Signature
from dscache.store.remote.connection import Remote
from dscache.store.remote.version import RECIPE, ROW_CHECK, STATE, RemoteVersion, chunk_names
from dscache.store.run_order import since_last_loss

LARGEST_CALLS_BYTES = 8 << 20  # About what the calls of a full chunk of tiny rows take.
TRIES = 2  # An object counts as damaged only if it comes out wrong twice.


def outline_of(remote: Remote, key: str) -> Version:
    return Cache(scratch_folder() / f"remote-{digest_json(str(remote))}").version(key)


def _writing() -> AbstractContextManager[None]:
    return writing(scratch_folder(), "set TMPDIR to another folder")


def fetch_facts(there: RemoteVersion) -> Version:
    """Fetch a version's recipe, state and check of rows into its outline, and return that."""
    outline = outline_of(there.remote, there.key)
    for name in {STATE, ROW_CHECK} - there.sizes.keys():
        (outline.folder / name).unlink(missing_ok=True)
    wanted = [name for name in (RECIPE, STATE, ROW_CHECK) if name in there.sizes]
    there.remote.map(partial(_fetch_fact, there, outline), [it for it in wanted if not (outline.folder / it).exists()])
    return outline


def _fetch_fact(there: RemoteVersion, outline: Version, name: str) -> None:
    if name == STATE:
        body = parse_json(there.remote.read(there.at(name), there.sizes[name]) or b"") or {}
        names = body.get("names")
        with _writing():
            write_json(outline.folder / name, format.dump_state(list(map(str, names)) if type(names) is list else []))
    elif fact := there.remote.read_sealed(there.at(name), there.sizes[name]):
        with suppress(*MALFORMED), _writing():
            (Recipe.from_json if name == RECIPE else format.load_row_check)(fact)
            write_sealed(outline.folder / name, fact, sync=False)


def fetch_others(
    there: RemoteVersion, stored: list[Chunk], *, but: Collection[str] = (), discard: bool
) -> tuple[list[Chunk], set[str]]:
    """Fetch the outlines of the remote's chunks that are not `stored` here. Also returns the damaged ones' stems."""
    known = {*but, *(chunk.stem for chunk in stored)}
    offered, lost = fetch_chunks(there, [stem for stem in there.stems if stem not in known], discard=discard)
    refreshed = there.refreshed_chunks(after=min(chunk.run.started for chunk in offered)) if offered else {}
    return since_last_loss(offered, {chunk.stem for chunk in (*offered, *stored)}, refreshed), lost


def fetch_chunks(there: RemoteVersion, stems: Iterable[str], *, discard: bool) -> tuple[list[Chunk], set[str]]:
    folder, chunks = outline_of(there.remote, there.key).chunks, {}
    for stem in stems:
        chunk = read_chunk(folder / f"{stem}.json")
        chunks[stem] = chunk if chunk and there.has_chunk(stem, chunk.size) else None
    unknown = [stem for stem, chunk in chunks.items() if chunk is None]
    chunks.update(there.remote.each(partial(_fetch_chunk, there, discard), unknown, largest=LARGEST_CALLS_BYTES))
    return list(filter(None, chunks.values())), {stem for stem, chunk in chunks.items() if chunk is None}


def _fetch_chunk(there: RemoteVersion, discard: bool, stem: str) -> Chunk | None:
    manifest_name, name, _ = chunk_names(stem)
    for _attempt in range(TRIES):
        manifest = format.load_manifest(
            there.remote.read_sealed(there.at(manifest_name), there.sizes[manifest_name]) or {}
        )
        if (
            manifest
            and manifest.stem == stem
            and there.has_chunk(stem, manifest.size)
            and type(manifest.calls_at) is int
        ):
            calls = there.remote.read(there.at(name), manifest.size, max(manifest.calls_at, 0)) or b""
            with suppress(*MALFORMED), _writing():
                return _store(Chunk(**vars(manifest), folder=outline_of(there.remote, there.key).chunks), calls)
    if discard:
        there.discard(stem)
    return None


def _store(chunk: Chunk, calls: bytes) -> Chunk:
    """Store a chunk's outline, whose file holds only the calls. Raises one of `MALFORMED` if they are unsound."""
    if chunk.legend.get(TRANSIT, {}).get("checksum") not in (None, xxhash.xxh3_128_hexdigest(calls)):
        raise ValueError("The calls do not match their checksum.")
    _check(chunk, calls)
    outline = replace(chunk, calls_at=0, legend={**chunk.legend, TRANSIT: {"calls_at": chunk.calls_at}})
    write_bytes(outline.path, calls, sync=False)
    if modules := _imports(outline):
        outline = outline.with_facts({IMPORTS: modules})
    write_sealed(outline.manifest, format.dump_manifest(outline), sync=False)
    return outline


def _check(chunk: Chunk, data: bytes) -> None:
    """Raise unless all that planning will read of a chunk's calls is well formed."""
    try:
        calls = pa.ipc.open_stream(data).read_all()
    except OSError as error:
        raise ValueError(error) from None
    calls.validate(full=True)
    signatures = {int(number): Signature.from_json(entry) for number, entry in chunk.legend["signatures"].items()}
    is_known = not signatures or set(calls["signature"].unique().to_pylist()) <= signatures.keys()
    is_named = all(isinstance(text, str) for read in chunk.reads for text in read)
    if not (
        is_known and is_named and calls.select(CALLS.names).schema.equals(CALLS) and chunk.seconds + chunk.rows >= 0
    ):
        raise ValueError("The calls are not those of their manifest.")
    format.load_acceptance(chunk.facts)


def as_stored(outline: Chunk, version: Version) -> Chunk:
    """The chunk that an outline stands for, at its place in a local version."""
    legend = {table: entries for table, entries in outline.legend.items() if table != TRANSIT}
    return replace(outline, calls_at=outline.legend[TRANSIT]["calls_at"], legend=legend, folder=version.chunks)


def _imports(outline: Chunk) -> list[str]:
    """The modules that checking a chunk's reads would import."""
    texts = outline.calls("reads").drop_null().to_pylist()
    own = (read for text in texts if '"module"' in text or "\\u" in text for read in format.load_reads(text))
    return sorted({read.name for reads in (outline.reads, own) for read in reads if read.kind == "module"})

"""The folder of a saved dataset. What it held stays loadable until the new one takes its place in one step."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import sys
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from datasets import Features

from dscache.errors import StorageError
from dscache.export.shards import Shard, texts
from dscache.files import TEMPORARY, listed, read_json, write_json
from dscache.store.cache import FORMAT, refuse_newer
from dscache.store.streams import read_stream

STATE, INFO, SPLITS, PARTIAL = "state.json", "dataset_info.json", "dataset_dict.json", ".dscache-partial"
_LITTER = re.compile(
    rf"\.DS_Store|Thumbs\.db|desktop\.ini|\.ipynb_checkpoints|\..+\.dscache\.(lock|json)|[0-9a-f]{{32}}{re.escape(TEMPORARY)}"
)
_OF_A_DATASET = re.compile(r"data-\d+-(of-\d+|[0-9a-f]{16})\.arrow|cache-[\w.-]+\.arrow|tmp\w{8}|dataset_info\.json")


@dataclass(frozen=True)
class Saved:
    """One split. `appended` counts the shards at its end that the last save added with `append=True`."""

    shards: list[Shard]
    state: dict[str, Any]
    info: dict[str, Any]
    appended: int = 0

    def files(self) -> dict[str, dict[str, Any]]:
        ours = {"format": FORMAT, "appended": self.appended, "shards": [asdict(shard) for shard in self.shards]}
        names = [{"filename": shard.filename} for shard in self.shards]
        return {STATE: {**self.state, "_data_files": names, "_dscache": ours}, INFO: self.info}


def _state(folder: Path) -> dict[str, Any] | None:
    state = read_json(folder / STATE)
    return state if state and isinstance(state.get("_data_files"), list) else None


def splits_in(path: Path) -> list[str | None]:
    """None stands for a single dataset."""
    return [None] if _state(path) else list((read_json(path / SPLITS) or {}).get("splits", []))


def read_saved(folder: Path) -> Saved | None:
    if not (state := _state(folder)):
        return None
    ours, info = state.get("_dscache", {}), read_json(folder / INFO) or {}
    refuse_newer(ours.get("format"), folder, "choose another path")
    if ours:
        return Saved([Shard(**shard) for shard in ours["shards"]], state, info, ours["appended"])
    names, features = [file["filename"] for file in state["_data_files"]], {}
    with suppress(OSError, IndexError, ValueError):
        features = texts(
            Features.from_dict(info["features"])
            if info.get("features")
            else Features.from_arrow_schema(read_stream(folder / names[0]).schema)
        )
    return Saved([Shard(name, features) for name in names], state, info)


def refuse_foreign(path: Path) -> None:
    if path.exists() and not path.is_dir():
        raise StorageError(f"{path} is a file. Choose a new or empty folder, or one that holds a saved dataset.")
    if foreign := _foreign(path, (path / PARTIAL).exists(), _own_folders(path)):
        raise StorageError(
            f"{path} holds {os.path.relpath(foreign[0], path)!r}, which is not part of a saved dataset, so it is left "
            "as it is. Choose a new or empty folder, or move that away."
        )


def _own_folders(path: Path) -> list[str]:
    """Those of the saved dataset's splits, and of the splits that an unfinished save was writing or replacing."""
    return [*filter(None, splits_in(path)), *(child.name for child in listed(path / PARTIAL) if child.is_dir())]


def _foreign(folder: Path, unfinished: bool, splits: list[str]) -> list[Path]:
    state, foreign = _state(folder), []
    named = {STATE, *(file.get("filename") for file in state["_data_files"])} if state else set()
    for path in listed(folder):
        if path.is_dir() and not path.is_symlink() and path.name in (PARTIAL, *splits):
            foreign += _foreign(path, unfinished, []) if path.name != PARTIAL else []
        elif not (path.name in named or _LITTER.fullmatch(path.name) or (path.name == SPLITS and read_json(path))):
            foreign += [path] * (path.is_dir() or not ((state or unfinished) and _OF_A_DATASET.fullmatch(path.name)))
    return foreign


def folder_of(path: Path, split: str | None) -> Path:
    return path if split is None else path / split


def publish(path: Path, splits: dict[str | None, Saved]) -> None:
    before, spare = splits_in(path), path.with_name(f".{path.name}.dscache-swap")
    shutil.rmtree(spare, ignore_errors=True)
    same = before == list(splits) and all(
        _files_in(folder_of(path, name)) == saved.files() for name, saved in splits.items()
    )
    one_switch = not before or before == list(splits) == [None]
    if not same and (one_switch or not _swap(path, spare, splits)):
        for name in [*before, *splits]:
            folder_of(path / PARTIAL, name).mkdir(parents=True, exist_ok=True)
        for marker in () if one_switch else (SPLITS, STATE):  # A mix of two datasets must not load.
            (path / marker).unlink(missing_ok=True)
        for name, saved in splits.items():
            _install(folder_of(path / PARTIAL, name), folder_of(path, name), saved)
        if None not in splits:
            write_json(path / SPLITS, {"splits": list(splits)})
    if not same or (path / PARTIAL).exists():
        _sweep(path, splits)


def _files_in(folder: Path) -> dict[str, Any]:
    return {name: read_json(folder / name) for name in (STATE, INFO)}


def _install(staged: Path, folder: Path, saved: Saved) -> None:
    """`state.json` is the switch. Around it, `dataset_info.json` names no features, so it suits both sides."""
    folder.mkdir(parents=True, exist_ok=True)
    for shard in saved.shards:
        if (staged / shard.filename).exists():
            os.replace(staged / shard.filename, folder / shard.filename)
    write_json(folder / INFO, {})
    for name, content in saved.files().items():
        write_json(folder / name, content)


def _swap(path: Path, spare: Path, splits: dict[str | None, Saved]) -> bool:
    """Several splits have no one file that switches them all, so build a folder of links and exchange the two."""
    try:
        for name, saved in splits.items():
            folder = folder_of(spare, name)
            for filename, content in saved.files().items():
                write_json(folder / filename, content)
            for shard in {shard.filename: shard for shard in saved.shards}.values():
                os.link(shard.find(folder_of(path / PARTIAL, name), folder_of(path, name)), folder / shard.filename)
        if None not in splits:
            write_json(spare / SPLITS, {"splits": list(splits)})
        shutil.copymode(path, spare)
        return not Path.cwd().is_relative_to(path) and _exchange(spare, path)
    except OSError:
        return False
    finally:
        shutil.rmtree(spare, ignore_errors=True)


def _exchange(one: Path, other: Path) -> bool:
    first, second, here, exchange = os.fsencode(one), os.fsencode(other), -100, 2
    with suppress(AttributeError, OSError, TypeError):
        if sys.platform == "darwin":
            return not ctypes.CDLL(None).renamex_np(first, second, exchange)
        return not ctypes.CDLL(None).renameat2(here, first, here, second, exchange)
    return False


def _sweep(path: Path, splits: dict[str | None, Saved]) -> None:
    """Remove what is left of the old dataset. Windows keeps files that are still mapped until the next save."""
    needed = {path / SPLITS} if None not in splits else set()
    for name, saved in splits.items():
        needed |= {folder_of(path, name) / file for file in (STATE, INFO, *(shard.filename for shard in saved.shards))}
    for folder in [*(path / name for name in _own_folders(path)), path]:
        for file in listed(folder):
            with suppress(OSError):
                if file not in needed and (
                    file.name in (STATE, SPLITS)
                    or file.suffix in (".arrow", TEMPORARY)
                    or _OF_A_DATASET.fullmatch(file.name)
                ):
                    file.unlink()
        with suppress(OSError):
            folder.rmdir()
    shutil.rmtree(path / PARTIAL, ignore_errors=True)

"""Helpers for the tests of saves."""

import random
import shutil
from pathlib import Path

import datasets
from datasets import Dataset, Features, Image
from datasets.fingerprint import get_temporary_cache_files_directory
from fsspec.implementations.memory import MemoryFileSystem

FILES = Features(image=Image(decode=False))


class Killed(BaseException):
    pass


class Lagging(MemoryFileSystem):
    """Files whose names end with `late` are listed as they were at the last `catch_up`. So answers `info` too."""

    protocol, cachable, late, listed = "lagging", False, (), {}

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("lagging://"))

    @classmethod
    def catch_up(cls):
        cls.listed = dict(cls.store)

    def ls(self, path, detail=True, **_):
        files = {name: file for name, file in self.store.items() if not name.endswith(self.late)}
        files |= {name: file for name, file in self.listed.items() if name.endswith(self.late)}
        folder, entries = self._strip_protocol(path) + "/", {}
        for name, file in files.items():
            if name.startswith(folder):
                child = folder + name.removeprefix(folder).partition("/")[0]
                entries[child] = {"name": child, "size": file.size, "type": "file" if child == name else "directory"}
        return list(entries.values()) if detail else list(entries)

    def info(self, path, **_):
        path = self._strip_protocol(path)
        for entry in self.ls(path.rpartition("/")[0]):
            if entry["name"] == path:
                return entry
        raise FileNotFoundError(path)


def load_from_disk(path):
    """The stock function, less its habit of serving what this process downloaded from a URL the first time."""
    if "://" in path:
        for download in Path(get_temporary_cache_files_directory()).iterdir():
            shutil.rmtree(download, ignore_errors=True)
    return datasets.load_from_disk(path)


def shards(path="out"):
    return {(file.name, file.stat().st_ino) for file in Path(path).rglob("*.arrow")}


def stamps(path):
    return {file: (file.stat().st_ino, file.stat().st_mtime_ns) for file in Path(path).rglob("*") if file.is_file()}


def put(path, seed, size=1000):
    """A file that is saved as an image and never decoded."""
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(random.Random(seed).randbytes(size))
    return str(path)


def dataset_of(paths):
    return Dataset.from_dict({"image": list(map(str, paths))}).cast_column("image", FILES["image"])


def embedded_in(path):
    return [(value["path"], value["bytes"]) for value in load_from_disk(path).data["image"].to_pylist()]


def content_of(paths):
    return [(Path(path).name, Path(path).read_bytes()) for path in paths]


def columns_of(data):
    return {name: split[:] for name, split in data.items()} if isinstance(data, dict) else data[:]

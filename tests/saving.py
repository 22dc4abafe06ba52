"""Helpers for the tests of saves."""

import random
import shutil
from pathlib import Path

import datasets
from datasets import Dataset, Features, Image
from datasets.fingerprint import get_temporary_cache_files_directory

FILES = Features(image=Image(decode=False))


class Killed(BaseException):
    pass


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

"""Reads what an installer has recorded about a package: its files, where it came from, and what it requires."""

from __future__ import annotations

import csv
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from dscache.muting import unobserved

COMPILED = (".so", ".pyd", ".dll", ".dylib")
# No result depends on these files, of which torch alone has ten thousand.
_INERT = (".pyc", ".pyi", ".h", ".hpp", ".cuh", ".cmake", ".pxd", ".a", ".lib", "py.typed")
_MOST_OWN_MODULES = 400  # A larger package is a library that was built from a clone.
# dscache runs on these or has rules for their objects, so they are libraries however they were installed.
_LIBRARIES = {
    *("anthropic", "cloudpickle", "dask", "datasets", "dill", "distributed", "dscache", "fsspec", "httpx"),
    *("huggingface_hub", "ipykernel", "ipython", "ipywidgets", "omegaconf", "openai", "platformdirs", "pydantic"),
    *("requests", "sentence_transformers", "tqdm", "transformers", "xarray"),
}


@dataclass(frozen=True)
class Distribution:
    """A `.dist-info` entry in a folder. After the package is installed again, it compares as another one."""

    folder: str
    entry: str
    record_stamp: tuple[int, int, int]  # The time, size and inode of RECORD.

    @property
    def name(self) -> str:
        return normalized(self.entry.partition("-")[0])

    @property
    def version(self) -> str:
        return self.entry.partition("-")[2].removesuffix(".dist-info")

    def text(self, name: str) -> str:
        """The text of a file in the `.dist-info` entry, or ""."""
        return _text(os.path.join(self.folder, self.entry, name))

    @cached_property
    def files(self) -> dict[str, tuple[str, str]]:
        """The recorded hash and size of each file of the package itself, by its path below `folder`."""
        rows = (row for row in csv.reader(self.text("RECORD").splitlines()) if len(row) == 3)
        outside = ("..", "/", "bin/", self.entry)
        return {
            path: (digest, size)
            for path, digest, size in rows
            if not (path.endswith(_INERT) or path.startswith(outside))
        }

    @cached_property
    def modules(self) -> list[str]:
        return [path for path in self.files if path.endswith(".py")]

    @cached_property
    def roots(self) -> list[str]:
        """The paths of its outermost packages, and of the modules that lie in no package."""
        found: list[str] = []
        for path in sorted(self.modules, key=lambda path: (path.count("/"), not path.endswith("/__init__.py"))):
            if not any(path.startswith(root + "/") for root in found):
                found.append(path.removesuffix("/__init__.py"))
        return found

    @cached_property
    def source(self) -> Literal["index", "editable", "folder", "url"]:
        """Where the package was installed from. A wheel that was found by name counts as from an index."""
        with suppress(ValueError, AttributeError):
            direct = json.loads(self.text("direct_url.json"))
            if self.text("INSTALLER").strip() == "conda":  # It keeps the folder in which the package was built.
                return "index"
            if "dir_info" in direct:
                return "editable" if direct["dir_info"].get("editable") else "folder"
            return "url"
        return "index"

    @cached_property
    def is_users(self) -> bool:
        """Whether the package counts as the user's own code: it is small, pure Python, and from a folder."""
        if self.source != "folder" or self.name in _LIBRARIES:
            return False
        return len(self.modules) <= _MOST_OWN_MODULES and not any(path.endswith(COMPILED) for path in self.files)

    @cached_property
    def platform(self) -> str:
        return " ".join(sorted(re.findall(r"^Tag: *(\S+)", self.text("WHEEL"), re.MULTILINE)))

    @cached_property
    def requirements(self) -> dict[str, bool]:
        """Map each distribution that is required without extras to whether it is required on every platform."""
        header = self.text("METADATA").partition("\n\n")[0]
        found = re.findall(r"^Requires-Dist: *([\w.-]+)[^;\n]*(;.*)?", header, re.MULTILINE)
        return {normalized(name): not marker for name, marker in found if "extra" not in marker}


def normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def at(folder: str, entry: str) -> Distribution | None:
    """The distribution for a `.dist-info` entry, or None if the installer has left no list of files."""
    try:
        status = os.stat(os.path.join(folder, entry, "RECORD"))
    except OSError:
        return None
    return _shared(Distribution(folder, entry, (status.st_mtime_ns, status.st_size, status.st_ino)))


@lru_cache(maxsize=1024)
def _shared(distribution: Distribution) -> Distribution:
    """The first equal distribution that was made, so that its cached properties are worked out once."""
    return distribution


def entries(folder: str) -> dict[str, str]:
    """The `.dist-info` entries of a folder, by the name of their distribution."""
    try:
        return _entries(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return {}


@lru_cache(maxsize=256)
def _entries(folder: str, _changed: int) -> dict[str, str]:
    return {normalized(it.partition("-")[0]): it for it in sorted(os.listdir(folder)) if it.endswith(".dist-info")}


def users_roots(folder: str) -> tuple[str, ...]:
    """The full paths of the packages and modules in a folder that count as the user's code."""
    with unobserved(), suppress(OSError):
        return _users_roots(folder, os.stat(folder).st_mtime_ns)
    return ()


@lru_cache(maxsize=256)
def _users_roots(folder: str, _changed: int) -> tuple[str, ...]:
    direct = (it for it in entries(folder).values() if os.path.exists(os.path.join(folder, it, "direct_url.json")))
    own = (found for entry in direct if (found := at(folder, entry)) and found.is_users)
    return tuple(os.path.join(folder, *root.split("/")) for found in own for root in found.roots)


def _text(path: str) -> str:
    with suppress(OSError), open(path, encoding="utf-8", errors="replace") as file:
        return file.read()
    return ""

"""Tells from the stack who is reading: the user's code, a library on its behalf, or a bystander such as logging."""

from __future__ import annotations

import os
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from dscache.code import origin

_WRAPPERS = os.path.dirname(os.path.abspath(__file__)) + os.sep
# Packages that only pass on the question of whoever called them.
_RELAYS = {"os", "genericpath", "posixpath", "ntpath", "pathlib", "glob", "collections", "_collections_abc", "string"}
# Modules that call whatever function the user hands them.
RUNNERS = {"threading", "concurrent.futures.thread", "multiprocessing.pool", "multiprocess.pool"}
# Packages that fetch the user's settings. What they ask about, the user asks about.
_SETTINGS = {
    *("decouple", "dotenv", "dynaconf", "environ", "environs", "hydra", "omegaconf", "pydantic", "pydantic_settings"),
    *("absl", "argparse", "click", "configargparse", "fire", "optparse", "typer", "tyro"),
}
# Packages and functions that show source, probe the system or take locks, whoever called them.
_BYSTANDERS = {
    *("coverage", "inspect", "logging", "traceback", "warnings", "_py_warnings"),
    *("mimetypes", "platform", "tempfile", "fasteners", "filelock", "portalocker"),
}
_BYSTANDING_FUNCTIONS = {"rmtree", "find_spec", "find_library"}
_PACKAGE_METADATA = ("importlib.metadata", "importlib_metadata")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


@lru_cache(maxsize=4096)
def _is_bystander(module: str) -> bool:
    return module.startswith(_PACKAGE_METADATA) or module.partition(".")[0] in _BYSTANDERS


class Asker(NamedTuple):
    """The frame that asked for a read, and the standard function through which it asked, if any."""

    frame: FrameType | None
    through: str
    is_user: bool

    @property
    def package(self) -> str:
        return package_of(self.frame) if self.frame else ""


class Callers(NamedTuple):
    """The frames above a read, innermost first, up to where dscache called the function or the thread started."""

    frames: list[FrameType]
    is_under_dscache: bool
    are_importing: bool

    @classmethod
    def starting_at(cls, frame: FrameType | None) -> Callers:
        frames, are_importing = [], False
        while frame is not None:
            code = frame.f_code
            if not code.co_filename.startswith(origin.OWN):
                frames.append(frame)
                are_importing = are_importing or code.co_name == "_find_and_load"
            elif not code.co_filename.startswith(_WRAPPERS):
                break
            frame = frame.f_back
        return cls(frames, frame is not None, are_importing)

    @property
    def are_bystanders(self) -> bool:
        """Whether the read is made for logging, locking or the like, and so cannot decide a result."""
        for frame in self.frames:
            if origin.is_user_code(frame):
                return False
            if _is_bystander(str(frame.f_globals.get("__name__"))) or frame.f_code.co_name in _BYSTANDING_FUNCTIONS:
                return True
        return False

    @property
    def asker(self) -> Asker:
        """The innermost frame that does more than pass the question on, as `os.path` does."""
        through = ""
        for frame in self.frames:
            if origin.is_user_code(frame):
                return Asker(frame, through, True)
            if (package := package_of(frame)) not in _RELAYS:
                return Asker(frame, through, package in _SETTINGS or frame.f_globals.get("__name__") in RUNNERS)
            through = frame.f_code.co_name
        return Asker(None, through, False)

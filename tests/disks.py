"""Worker processes with a disk of their own: in a private mount namespace, other folders stand in for some of ours."""

import ctypes
import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

NEW_USER_AND_MOUNTS, BIND = 0x10000000 | 0x00020000, 0x1000


@cache
def are_possible():
    return (
        bool(shutil.which("unshare"))
        and not subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode
    )


def use_own(folders):
    """From now on, this process and its children find each value in the place of its key. It must have one thread."""
    libc, user, group = ctypes.CDLL(None, use_errno=True), os.getuid(), os.getgid()
    _check(libc.unshare(NEW_USER_AND_MOUNTS))
    for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    for place, own in folders.items():
        _check(libc.mount(os.fsencode(own), os.fsencode(place), None, BIND, None))
    os.chdir(os.getcwd())


def _check(code):
    if code:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def command(folders, *arguments):
    """The command that runs `python *arguments` in that way."""
    return [
        sys.executable,
        __file__,
        *(f"{place}{os.pathsep}{own}" for place, own in folders.items()),
        "--",
        *arguments,
    ]


if __name__ == "__main__":
    cut = sys.argv.index("--")
    use_own(dict(pair.split(os.pathsep) for pair in sys.argv[1:cut]))
    os.execv(sys.executable, [sys.executable, *sys.argv[cut + 1 :]])

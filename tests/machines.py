"""Several machines in one process: each has a cache folder of its own, and they share only the remote."""

import json
import os
import shutil
import sys
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from support import called, switched

from dscache import cached_map, explain
from dscache.cli import main
from dscache.fs.files import scratch_folder


def sample(row):
    """A result that shows which run computed it."""
    called()
    if row["n"] == 5 and switched("down"):
        raise ConnectionError
    return {"draw": os.urandom(8).hex()}


def switch(monkeypatch, is_down):
    monkeypatch.setattr(sys, "_test_switch_down", is_down, raising=False)


class Machine:
    def __init__(self, folder):
        self.cache = folder

    def wake(self):
        """What this process remembers of the remote is not this machine's."""
        for outlines in scratch_folder().glob("remote-*"):
            shutil.rmtree(outlines)
        return {"cache_dir": self.cache}

    def map(self, data, function=sample, **options):
        return cached_map(data, function, **self.wake(), **options)

    def draws(self, data, **options):
        return self.map(data, **options)["draw"][:]

    def explain(self, data, function=sample, **options):
        return explain(data, function, **self.wake(), **options)

    def command(self, *arguments, code=0):
        self.wake()
        with redirect_stdout(StringIO()) as out, redirect_stderr(out):
            assert main([*arguments, "--cache-dir", str(self.cache)]) == code, out.getvalue()
        return json.loads(out.getvalue()) if "--json" in arguments else out.getvalue()

    def chunks(self):
        return sorted(self.cache.glob("recipes/*/chunks/*.arrow"))


def flipped(content, place=None):
    content = bytearray(content)
    content[len(content) // 2 if place is None else place] ^= 1
    return bytes(content)

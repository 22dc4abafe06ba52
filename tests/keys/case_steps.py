"""What is done to a key case's project, each time in a new process. `main` takes a step's name and a folder."""

import json
import os
import sys
import types
from pathlib import Path

import dscache

ROWS = [
    {"text": "Seven Swans a-swimming, 7 of them!", "n": 3},
    {"text": " the owl and THE pussycat ", "n": 4},
    {"text": "naïve <i>owl</i> facts", "n": 11},
]


def load_main():
    sys.path.insert(0, os.getcwd())
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.abspath("main.py")
    exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
    return main.fn


def values(fn):
    return [fn(dict(row))["out"] for row in ROWS]


def setup(home):
    exec((home / "setup.py").read_text(encoding="utf-8"), {})


def cache(home):
    """The step as a user runs it. This uses only public names, so that any release can compute pins."""
    from keys.case_data import DATA

    result = dscache.cached_map(DATA, load_main(), cache_dir=home / "cache")
    report = dscache.history()[-1]
    return {"status": report.status, "verdict": str(report), "values": result["out"][:]}


def call(home):
    """The truth: the function called with no cache. It is also packed for the worker."""
    from dscache.execute.workers.pack import pack

    fn = load_main()
    key = dscache.keys.describe(fn, {}).recipe.key
    (home / "packed").write_bytes(pack(fn))
    return {"key": key, "values": values(fn)}


def work(home):
    """A worker, which has never seen the project's modules."""
    from dscache.execute.workers.unpack import unpack

    fn = unpack((home / "packed").read_bytes())
    return {"key": dscache.keys.describe(fn, {}).recipe.key, "values": values(fn)}


def main():
    step, home = globals()[sys.argv[1]], Path(sys.argv[2])
    del sys.argv[1:]
    sys.path.pop(0)
    (home / "reply.json").write_text(json.dumps(step(home)))
    os._exit(0)  # Shutting down an interpreter takes longer than a step.

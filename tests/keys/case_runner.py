"""Runs the small projects in `cases/` before and after an edit, each time in a new process.

A case starts with `== miss: name` or `== hit: name`, and has files that start with `-- path`. `main.py` defines `fn`.
`<<old|new>>` marks the edit. The files `setup` (Python, run first), `env` (NAME=value lines), `needs` (libraries)
and `moved` (the project is copied elsewhere for the second run) are instructions.
"""

import gc
import importlib.util
import json
import os
import re
import sys
import traceback
import types
from dataclasses import dataclass
from pathlib import Path

ROWS = [
    {"text": "Seven Swans a-swimming, 7 of them!", "n": 3},
    {"text": " the owl and THE pussycat ", "n": 4},
    {"text": "naïve <i>owl</i> facts", "n": 11},
]
EDIT = re.compile(r"<<(.*?)\|(.*?)>>", re.DOTALL)


@dataclass(frozen=True)
class Case:
    name: str
    expected: str
    files: dict[str, str]

    @property
    def needs(self):
        return self.files.get("needs", "").split()

    @property
    def can_run(self):
        return all(importlib.util.find_spec(name.partition(".")[0]) for name in self.needs)


def load_cases():
    cases = []
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        _, *found = re.split(r"^== (hit|miss): (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for expected, name, body in zip(found[::3], found[1::3], found[2::3]):
            main, *rest = re.split(r"^-- (\S+)\n", body, flags=re.MULTILINE)
            cases.append(Case(name, expected, {"main.py": main, **dict(zip(rest[::2], rest[1::2]))}))
    return cases


def write_project(case, home, phase):
    project = home / ("elsewhere" if phase and "moved" in case.files else "project")
    files = {name: EDIT.sub(lambda edit: edit[phase + 1], text) for name, text in case.files.items()}
    for name, text in files.items():
        if name not in ("setup", "env", "needs", "moved"):
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text.rstrip("\n") + "\n", encoding="utf-8")
    os.chdir(project)
    exec(files.get("setup", ""), {})
    return {"project": str(project), "env": dict(line.split("=") for line in files.get("env", "").split())}


def load_main(project, env):
    os.chdir(project)
    os.environ.update(env)
    sys.path.insert(0, project)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.join(project, "main.py")
    exec(compile(Path(main.__file__).read_bytes(), main.__file__, "exec"), vars(main))
    return main.fn


def outputs(fn):
    return json.dumps([fn(dict(row)) for row in ROWS])


def run_keys(home, project, env):
    """What a cache would do with keys alone: a hit is the same key, with every earlier read still holding."""
    from dscache import keys
    from dscache.observe.hooks import observe
    from dscache.observe.reads import Read, holds, read_place
    from dscache.ship.pack import pack

    fn, earlier = load_main(project, env), home / "earlier.json"
    capture = keys.describe(fn, {})
    before = json.loads(earlier.read_text()) if earlier.exists() else {"key": ""}
    is_hit = before["key"] == capture.recipe.key and all(holds(Read(*read)) for read in before["reads"])
    (home / "packed").write_bytes(pack(fn))
    capture.clear_caches()
    with observe() as reads:
        output = outputs(fn)
    state = capture.changed(reads)
    reads += [read_place()] * (project in output)
    earlier.write_text(json.dumps({"key": "" if state else capture.recipe.key, "reads": reads}))
    return {"hit": is_hit, "output": output, "key": capture.recipe.key, "state": state}


def run_worker(home, project, env):
    """A process that has never seen the project's modules."""
    from dscache import keys
    from dscache.ship.unpack import unpack

    os.chdir(project)
    os.environ.update(env)
    fn = unpack((home / "packed").read_bytes())
    return {"key": keys.describe(fn, {}).recipe.key, "output": outputs(fn)}


def run_cached_map(home, project, env):
    import datasets

    import dscache

    fn = load_main(project, env)
    result = dscache.cached_map(datasets.Dataset.from_list(ROWS), fn, cache_dir=home / "cache")
    return {"hit": dscache.history()[-1].status == "hit", "output": json.dumps(result["out"][:], default=str)}


def forked(home, step, *arguments):
    reply = home / "reply.json"
    reply.write_text(json.dumps({"error": "the process died"}))
    if child := os.fork():
        os.waitpid(child, 0)
        return json.loads(reply.read_text())
    try:
        reply.write_text(json.dumps(step(*arguments)))
    except BaseException:
        reply.write_text(json.dumps({"error": traceback.format_exc()}))
    finally:
        os._exit(0)


def main(folder, phase, steps, names):
    cases = [case for case in load_cases() if case.name in names]
    for module in ["dscache.keys", *["datasets"] * ("cached_map" in steps), *(n for c in cases for n in c.needs)]:
        importlib.import_module(module)
    gc.freeze()
    results = {}
    for index, case in enumerate(cases):
        home = folder / str(index)
        home.mkdir(exist_ok=True)
        place = forked(home, write_project, case, home, phase)
        run = {step: globals()[f"run_{step}"] for step in steps}
        results[case.name] = {
            step: place if "error" in place else forked(home, run[step], home, *place.values()) for step in steps
        }
    (folder / f"results{phase}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split(), sys.argv[4:])

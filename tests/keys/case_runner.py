"""Runs the small projects in `cases/` before and after an edit, each time in a new process.

A case starts with `== miss: name` or `== hit: name`, and has files that start with `-- path`. `main.py` defines `fn`,
which returns the column `out`. `<<old|new>>` marks the edit. The files `setup` (Python, run first), `env` (NAME=value
lines), `needs` (libraries) and `moved` (the project is copied elsewhere for the second run) are instructions.
"""

import importlib.util
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import warm

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

HERE = Path(__file__).parent
EDIT = re.compile(r"<<(.*?)\|(.*?)>>", re.DOTALL)
INSTRUCTIONS = ("setup", "env", "needs", "moved")
BEFORE, AFTER, LIGHT = 0, 1, 2
PINS = tomllib.loads((HERE / "pins.toml").read_text(encoding="utf-8"))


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

    def text(self, name, phase):
        return EDIT.sub(lambda edit: edit[phase + 1], self.files.get(name, ""))


def load_cases():
    cases = []
    for path in sorted(HERE.glob("cases/*.txt")):
        _, *found = re.split(r"^== (hit|miss): (.+)\n", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for expected, name, body in zip(found[::3], found[1::3], found[2::3]):
            main, *rest = re.split(r"^-- (\S+)\n", body, flags=re.MULTILINE)
            cases.append(Case(name, expected, {"main.py": main, **dict(zip(rest[::2], rest[1::2]))}))
    return cases


def make_parents():
    """One for each phase, so that the two share neither a hash seed nor the addresses of their objects.

    A third has not loaded `datasets`, which makes it much quicker to fork.
    """
    path = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
    shipping = ["keys.case_steps", "dscache.execute.workers.pack", "dscache.execute.workers.unpack"]
    caching = [*shipping, "keys.case_data", "dscache.api.map", "dscache.fs.stamps"]
    seeds = {"5": caching, "6": caching, "7": shipping}
    return [warm.Parent(imports, {**env, "PYTHONHASHSEED": seed}) for seed, imports in seeds.items()]


class Project:
    """A case's files on disk, as they are before its edit or after it."""

    def __init__(self, case, phase, home, parents):
        self.case, self.home, self.phase, self.parents = case, home, phase, parents
        self.folder = home / ("elsewhere" if phase == AFTER and "moved" in case.files else "project")
        self.env = dict(line.split("=", 1) for line in case.text("env", phase).split())
        for name in (name for name in case.files if name not in INSTRUCTIONS):
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(case.text(name, phase).rstrip("\n") + "\n", encoding="utf-8")
        if setup := case.text("setup", phase).strip():
            (home / "setup.py").write_text(setup, encoding="utf-8")
            self.run("setup")

    def run(self, step):
        """Do one of the steps in `case_steps.py`, and return its answer."""
        script = self.home / "step.py"
        script.write_text("from keys.case_steps import main\nmain()\n")
        parent = self.parents[self.phase if step == "cache" or self.case.needs else LIGHT]
        env = {**parent.env, **self.env}
        process = parent.start([script, step, self.home], cwd=self.folder, env=env, imports=self.case.needs)
        _, errors = process.communicate(timeout=240)
        assert process.returncode == 0, errors
        return json.loads((self.home / "reply.json").read_text())


def stored_keys(cache):
    return sorted(path.name for path in cache.glob("recipes/*"))

"""A project that version 0.1.0 ran still hits, with no call, and still notices what its steps read.

`1/project` must never be written again. For a new format, copy its sources and run `python test_project.py FOLDER`
with the release that brings the format.
"""

import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("1") / "project"
ROWS = [0, 1, 2, 3, 4, 5]
EXPECTED = "expected.json"


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "project")


def run_pipeline(project, numbers=ROWS, **env):
    """Its rows by step, its statuses, and the calls that it made."""
    from support import run

    code, env = (project / "pipeline.py").read_text(encoding="utf-8"), {"DSCACHE_DIR": project / "cache", **env}
    printed = json.loads(run(project, code, *numbers, name="pipeline.py", env=env)[0])
    log = project / "calls.log"
    return printed["rows"], printed["verdicts"], Counter(log.read_text().split() if log.exists() else [])


def stored_rows():
    return json.loads((STORED / EXPECTED).read_text())


def test_every_step_hits_with_no_call(project):
    rows, verdicts, calls = run_pipeline(project)
    assert (rows, calls) == (stored_rows(), {})
    assert [status for _, status in verdicts] == ["hit"] * 13


def test_stored_calls_are_found_in_another_order(project):
    order = [4, 5, 0, 1, 2, 3]
    rows, _, calls = run_pipeline(project, order)
    assert calls == {}
    for step in ("row_wise", "by_split", "shared_file", "own_file", "lazy_model", "refreshed", "saved"):
        assert rows[step] == [stored_rows()[step][number] for number in order], step


def test_a_new_row_is_all_that_is_computed(project):
    rows, _, calls = run_pipeline(project, [*ROWS, 6])
    assert (calls.pop("by_split"), len(calls), set(calls.values())) == (2, 10, {1})
    for step, stored in stored_rows().items():
        assert rows[step][: len(stored)] == stored, step


def test_what_the_steps_read_is_still_checked(project):
    (project / "stop-words.txt").write_text("owl\n")
    (project / "model.json").write_text('{"weight": 10}\n')
    (project / "notes" / "2.txt").write_text("edited")
    rows, _, calls = run_pipeline(project, PIPELINE_LANGUAGE="fr")
    assert calls == {"shared_file": 6, "lazy_model": 6, "surroundings": 6, "own_file": 1}
    assert (rows["shared_file"][0]["kept"], rows["lazy_model"][1]["score"]) == (["the"], 10)
    assert (rows["own_file"][2]["note"], rows["surroundings"][0]["seen"]) == ("edited", "0 ['fr', False, 6]")


def write(project):
    env = {**os.environ, "DSCACHE_DIR": "cache", "PIPELINE_REFRESH": "1"}
    printed = subprocess.check_output([sys.executable, "-B", "pipeline.py", *map(str, ROWS)], cwd=project, env=env)
    (project / EXPECTED).write_text(json.dumps(json.loads(printed)["rows"]))
    (project / "calls.log").unlink()
    for passing in ("live", "locks", "digests"):
        shutil.rmtree(project / "cache" / passing, ignore_errors=True)


if __name__ == "__main__":
    write(Path(sys.argv[1]))

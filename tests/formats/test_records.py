"""The rarer records that version 0.1.0 stored still open whole, and serve with no call.

`1/records` must never be written again. For a new format, copy its `steps.py` and run `python test_records.py FOLDER`
with the release that brings the format.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

STORED = Path(__file__).with_name("1") / "records"
ROWS = [0, 1, 2, 3, 4, 5]


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(STORED, tmp_path / "records")


def run_step(project, name, argument):
    """Its result, its status, and how many calls it made."""
    from support import run

    code, log = (project / "steps.py").read_text(encoding="utf-8"), project / "calls.log"
    log.unlink(missing_ok=True)
    printed, _ = run(project, code, name, json.dumps(argument), name="steps.py", env={"DSCACHE_DIR": project / "cache"})
    return (*json.loads(printed), len(log.read_text().split()) if log.exists() else 0)


def shards(project):
    return [entry["filename"] for entry in json.loads((project / "saved" / "state.json").read_text())["_data_files"]]


def test_rows_of_batches_serve_in_any_order(project):
    assert run_step(project, "per_row", ROWS) == ([7, 11, 5, 0, 7, 11], "hit", 0)
    assert run_step(project, "per_row", [5, 2, 0]) == ([11, 5, 7], "hit", 0)
    assert run_step(project, "per_row", [6, 1]) == ([9, 11], "partial", 1)


def test_accepted_rows_serve_without_their_token(project):
    assert any('"accepted"' in path.read_text() for path in project.glob("cache/recipes/*/chunks/*.json"))
    loud = ["THE OWL", "AND THE CAT", "NAÏVE", "", "THE OWL", "WENT TO SEA"]
    assert run_step(project, "accepted", ROWS) == (loud, "hit", 0)
    assert run_step(project, "accepted", [2, 1]) == (["NAÏVE", "AND THE CAT"], "hit", 0)


def test_a_large_input_hits_and_grows_by_its_plan(project):
    assert any("sections" in json.loads(path.read_text()) for path in project.glob("cache/recipes/*/results/*.json"))
    assert run_step(project, "planned", 0) == (5462, "hit", 0)
    assert run_step(project, "planned", 3) == (5463, "partial", 1)


def test_a_remote_serves_the_rows_of_its_refresh(project):
    refreshed = json.loads((project / "refreshed.json").read_text())
    assert run_step(project, "shared", ROWS) == (refreshed, "hit", 0)


def test_a_save_keeps_its_shards_when_a_row_comes_first(project):
    numbers, before = list(range(48)), shards(project)
    assert len(before) > 2
    assert run_step(project, "saved", numbers)[:2] == (numbers, "hit")
    assert run_step(project, "saved", [99, *numbers])[:2] == ([99, *numbers], "partial")
    assert set(before[1:]) <= set(shards(project))


def test_the_cache_and_the_remote_are_sound(project, capsys, monkeypatch):
    from dscache.cli import main

    assert main(["verify", "--cache-dir", str(project / "cache")]) == 0
    assert "Checked 4 versions" in capsys.readouterr().out
    monkeypatch.setenv("DSCACHE_REMOTE", str(project / "remote"))
    assert main(["verify", "--remote"]) == 0
    assert "Checked 1 version" in capsys.readouterr().out


def write(project):
    env = {**os.environ, "DSCACHE_DIR": "cache"}
    printed = subprocess.check_output([sys.executable, "-B", "steps.py", "write"], cwd=project, env=env)
    (project / "refreshed.json").write_text(json.dumps(json.loads(printed)[0]))
    for passing in ("another-machine", "cache/live", "cache/locks", "cache/digests", "cache/saves"):
        shutil.rmtree(project / passing, ignore_errors=True)
    for passing in (project / "calls.log", *project.glob(".*.lock")):
        passing.unlink()


if __name__ == "__main__":
    write(Path(sys.argv[1]))

"""Each project in `cases/` misses exactly when its edit changes the output, and runs the same in a worker."""

import json
import os
import subprocess
import sys

import pytest
from keys import case_runner

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks")
CASES = [case for case in case_runner.load_cases() if case.can_run]
PLAIN = [case for case in CASES if not case.needs]
WITH_LIBRARIES = [case for case in CASES if case.needs]
RETURNS_PLACE = "moved project whose path is returned"


def run(folder, cases, steps):
    for phase in (0, 1):
        env = {**os.environ, "PYTHONHASHSEED": str(phase + 5), "PYTHONDONTWRITEBYTECODE": "1", "OMP_NUM_THREADS": "1"}
        command = [sys.executable, case_runner.__file__, folder, str(phase), steps, *(case.name for case in cases)]
        subprocess.run(command, env={**env, "TOKENIZERS_PARALLELISM": "false"}, check=True)
    return [json.loads((folder / f"results{phase}.json").read_text()) for phase in (0, 1)]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("cases"), PLAIN, "keys worker")


@pytest.fixture(scope="module")
def with_libraries(tmp_path_factory):
    return run(tmp_path_factory.mktemp("cases"), WITH_LIBRARIES, "keys worker")


def check(case, results):
    first, second = (phase[case.name] for phase in results)
    for step in (*first.values(), *second.values()):
        assert "error" not in step, step["error"]
    assert (first["keys"]["output"] == second["keys"]["output"]) == (case.expected == "hit"), "the case is wrong"
    assert first["keys"]["state"] == second["keys"]["state"] == []
    assert second["keys"]["hit"] == (case.expected == "hit")
    assert second["worker"] == {name: second["keys"][name] for name in ("key", "output")}


@pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
def test_an_edit_misses_exactly_when_it_matters(case, plain):
    check(case, plain)


@pytest.mark.parametrize("case", WITH_LIBRARIES, ids=lambda case: case.name)
def test_an_edit_around_a_library_misses_exactly_when_it_matters(case, with_libraries):
    check(case, with_libraries)


def check_cached_map(folder, cases):
    first, second = run(folder, cases, "cached_map")
    for case in cases:
        before, after = first[case.name]["cached_map"], second[case.name]["cached_map"]
        assert after["hit"] == (before["output"] == after["output"]) == (case.expected == "hit"), case.name


@pytest.mark.once
def test_cached_map_agrees_on_a_sample_of_the_cases(tmp_path):
    check_cached_map(tmp_path, PLAIN[::15])


@pytest.mark.once
def test_a_moved_project_does_not_return_paths_in_its_old_place(tmp_path):
    check_cached_map(tmp_path, [case for case in PLAIN if case.name == RETURNS_PLACE])

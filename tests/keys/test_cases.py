"""Each project in `cases/` misses exactly when its edit changes the output, and runs the same in a worker."""

import json
import sys

import pytest
import warm
from keys.case_runner import AFTER, BEFORE, PINS, Project, load_cases, make_parents, stored_keys

pytestmark = pytest.mark.skipif(not warm.CAN_FORK, reason="a thousand new interpreters would take too long")
CASES = load_cases()
PLAIN = [case for case in CASES if not case.needs]
WITH_LIBRARIES = [case for case in CASES if case.needs and case.can_run]


@pytest.fixture(scope="class")
def parents():
    """Each class has its own, so that the plain cases run with no heavy library loaded."""
    made = make_parents()
    yield made
    for parent in made:
        parent.stop()


def check(case, home, parents):
    """Run a case through `cached_map`, and return its keys in the order in which they were used."""
    first = Project(case, BEFORE, home, parents).run("cache")
    keys = stored_keys(home / "cache")
    edited = Project(case, AFTER, home, parents)
    second, truth, worker = edited.run("cache"), edited.run("call"), edited.run("work")

    assert second["values"] == truth["values"], "the result is stale or wrong"
    assert (second["status"] == "hit") == (case.expected == "hit"), second["verdict"]
    assert (repr(first["values"]) == repr(second["values"])) == (case.expected == "hit"), "the case is wrong"
    assert not list(home.glob("cache/recipes/*/state.json")), first["verdict"] + second["verdict"]
    assert repr(worker) == repr(truth)  # As text, since 3 == 3.0.
    return keys + [key for key in stored_keys(home / "cache") if key not in keys]


def pin_of(case):
    """None for a case that is newer than the release."""
    if case.name in PINS["depend_on_python"] and not sys.version.startswith(PINS["python"] + "."):
        return None
    return PINS["changed"].get(case.name) or PINS["released"].get(case.name)


class TestPlain:
    @pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
    def test_an_edit_misses_exactly_when_it_matters(self, case, tmp_path, parents):
        keys = check(case, tmp_path, parents)
        pinned = pin_of(case) or keys
        line = f"{json.dumps(case.name)} = {json.dumps(keys)}"
        assert keys == pinned, f"Stored results would miss. If that is meant, add to [changed] in pins.toml:\n{line}"


@pytest.mark.xdist_group("key cases with libraries")
class TestWithLibraries:
    @pytest.mark.parametrize("case", WITH_LIBRARIES, ids=lambda case: case.name)
    def test_an_edit_misses_exactly_when_it_matters(self, case, tmp_path, parents):
        check(case, tmp_path, parents)


def test_every_pin_belongs_to_one_case():
    names = [case.name for case in CASES]
    assert len(names) == len(set(names))
    assert {*PINS["changed"], *PINS["depend_on_python"]} <= set(PINS["released"]) <= {case.name for case in PLAIN}

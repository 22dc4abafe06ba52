"""Each project in `cases/` misses exactly when its edit changes the output, and runs the same in a worker."""

import json
import sys
import sysconfig
from importlib import metadata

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
    """The released keys, or None if the case is newer or its keys depend on versions that are not installed here."""
    pin = PINS["with_libraries"].get(case.name)
    if (pin or case.name in PINS["depend_on_python"]) and not sys.version.startswith(PINS["python"] + "."):
        return None
    if pin and not (sysconfig.get_platform() == PINS["platform"] and all(map(is_as_pinned, pin["libraries"]))):
        return None
    return PINS["changed"].get(case.name) or (pin["keys"] if pin else PINS["released"].get(case.name))


def is_as_pinned(library):
    return [found.version for found in metadata.distributions(name=library)][:1] == [PINS["versions"][library]]


def check_with_pin(case, home, parents):
    keys = check(case, home, parents)
    line, pinned = f"{json.dumps(case.name)} = {json.dumps(keys)}", pin_of(case) or keys
    assert keys == pinned, f"Stored results would miss. If that is meant, add to [changed] in pins.toml:\n{line}"


@pytest.mark.filler
class TestPlain:
    @pytest.mark.parametrize("case", PLAIN, ids=lambda case: case.name)
    def test_an_edit_misses_exactly_when_it_matters(self, case, tmp_path, parents):
        check_with_pin(case, tmp_path, parents)


@pytest.mark.long
@pytest.mark.xdist_group("key cases with libraries")
@pytest.mark.thorough
class TestWithLibraries:
    @pytest.mark.parametrize("case", WITH_LIBRARIES, ids=lambda case: case.name)
    def test_an_edit_misses_exactly_when_it_matters(self, case, tmp_path, parents):
        check_with_pin(case, tmp_path, parents)


def test_every_pin_belongs_to_one_case():
    names = [case.name for case in CASES]
    assert len(names) == len(set(names))
    assert {*PINS["changed"], *PINS["depend_on_python"]} <= {*PINS["released"], *PINS["with_libraries"]} <= set(names)

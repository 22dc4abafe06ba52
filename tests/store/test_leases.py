"""What other processes can tell of the versions that one uses."""

import os
import subprocess
import sys
import threading

import pytest
from support import numbers, start

from dscache import cached_map
from dscache.fs.files import read_json, write_json
from dscache.store import leases
from dscache.store.cache import Cache

ONE, OTHER = "1" * 32, "2" * 32
STEPS = """
    import sys
    from dscache.store import leases
    from dscache.store.cache import Cache

    for key in sys.argv[1:]:
        with leases.during_step(cache := Cache.open()):
            leases.lease(cache.version(key))
            input("working\\n")
        input("resting\\n")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows what another process has mapped")
def test_a_version_is_in_use_as_a_whole_only_while_a_step_works_with_it(tmp_path):
    process, seen = start(tmp_path, STEPS, ONE, OTHER, ONE, stdin=subprocess.PIPE), []
    while line := process.stdout.readline():
        seen.append((line.strip(), leases.of_others(Cache.open()).whole))
        process.stdin.write("\n")
        process.stdin.flush()
    process.communicate()
    assert seen == [state for key in (ONE, OTHER, ONE) for state in (("working", {key}), ("resting", set()))]


def test_a_step_that_ends_on_another_thread_leaves_ours_its_version():
    def other_step():
        with leases.during_step(cache):
            leases.lease(cache.version(OTHER))

    with leases.during_step(cache := Cache.open()):
        leases.lease(cache.version(ONE))
        (thread := threading.Thread(target=other_step)).start()
        thread.join()
        assert ONE in leases.in_use(cache).whole
    assert not leases.in_use(cache).whole


def test_a_hit_shows_that_its_process_lives_without_replacing_the_lease(cache):
    def step():
        return cached_map(numbers(3), lambda row: {"x": 1})

    step()
    (lease,) = (cache / "live").glob("*.json")
    os.utime(lease, (1, 1))
    before = lease.stat()
    step()
    assert os.path.samestat(lease.stat(), before)
    assert lease.stat().st_mtime > before.st_mtime


def test_a_key_is_listed_again_after_an_interrupt_as_it_was_given_up(cache, monkeypatch):
    def step(key):
        with leases.during_step(Cache.open()):
            leases.lease(Cache.open().version(key))

    def write_and_stop(path, body, **options):
        write_json(path, body, **options)
        if body["keys"] == [OTHER]:
            raise KeyboardInterrupt

    step(ONE)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(leases, "REVIEW_SECONDS", 0)
        patch.setattr(leases, "write_json", write_and_stop)
        step(OTHER)
    step(ONE)
    assert [read_json(path)["keys"] for path in (cache / "live").glob("*.json")] == [[ONE, OTHER]]

"""Several users share a group-writable cache, whatever their umasks. A private one stays private."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import finish, last, numbers, picture, start

import dscache
from dscache import cached_map, from_folder

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no umask")
ALICE, BOB, TEAM = 61001, 61002, 61000
AS_USER = """
    import contextlib, io, os, sys
    import dscache
    from dscache.cli import main
    from support import numbers

    def double(batch):
        return {"m": [n * 2 for n in batch["n"]]}

    def count():
        yield from ({"n": n} for n in range(2))

    def work(rows):
        doubled = dscache.cached_map(numbers(rows), double, batched=True, per_row=True)
        counted = dscache.from_generator(count)
        assert counted.map(lambda row: {"k": -row["n"]}).sort("k")["k"][:] == [-1, 0]  # `datasets` caches these.
        dscache.cached_map(dscache.from_folder("photos"), lambda row: {"w": row["image"].width})
        return doubled

    def command(*words):
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(words) == 0

    # A user may be unable to read this Python, so all is imported first, with a cache of its own.
    user, team, umask, rows = map(int, sys.argv[1:5])
    shared, os.environ["DSCACHE_DIR"] = os.environ["DSCACHE_DIR"], f"warm-up-{os.getpid()}"
    work(3), work(4), command("gc"), command("verify")
    dscache.fs.files.scratch_folder.cache_clear()
    os.environ["DSCACHE_DIR"] = shared
    os.setgroups([team]), os.setgid(user), os.setuid(user), os.umask(umask)

    held = work(rows) if rows else command("verify") or command("gc", "--max-size", "0")
    print(*(report.rows_computed for report in dscache.history()[8:]), flush=True)
    sys.stdin.read()
"""


def entries(folder):
    return {path: path.stat() for path in Path(folder).rglob("*")}


@pytest.mark.slow
@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="only root can act as other users")
@pytest.mark.parametrize(("mode", "umask"), [(0o770, 0o077), (0o2775, 0o022)], ids=oct)
def test_users_reuse_extend_and_remove_each_other_s_work(mode, umask):
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        (cache := Path(home, "cache")).mkdir()
        os.chown(cache, 0, TEAM)
        cache.chmod(mode)
        Path(home, "photos").mkdir()
        picture(Path(home, "photos", "a.png"))

        def begin(user, rows):
            process = start(home, AS_USER, user, TEAM, umask, rows, env={"DSCACHE_DIR": cache}, stdin=subprocess.PIPE)
            line = process.stdout.readline()
            assert line, finish(process)
            return process, line.split()

        alice, computed = begin(ALICE, 5)
        assert computed == ["5", "2", "1", "1"]
        for rows, new in ((5, "0"), (7, "2")):
            bob, computed = begin(BOB, rows)
            finish(bob)
            assert computed == [new, "0", "0", "0"]
        ours = [status for path, status in entries(cache).items() if not path.name.startswith("cache-")]
        assert {(status.st_gid, status.st_mode & 0o666) for status in ours} == {(TEAM, mode & 0o666)}

        finish(begin(BOB, 0)[0])
        assert list(cache.glob("recipes/*/chunks/*.arrow")), "Alice still uses them"
        alice.kill()
        alice.communicate()
        finish(begin(BOB, 0)[0])
        assert not [*cache.glob("recipes/*"), *cache.glob("live/*")]


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.mark.parametrize(
    ("mode", "mask", "expected"),
    [
        (0o700, 0o077, 0o600),
        (0o755, 0o022, 0o644),
        (0o1777, 0o077, 0o600),
        (0o770, 0o077, 0o660),
        (0o3775, 0o027, 0o664),
    ],
    ids=oct,
)
def test_only_a_group_writable_cache_overrides_the_umask(cache, tmp_path, umask, mode, mask, expected):
    picture(tmp_path / "a.png")
    cache.chmod(mode)
    umask(mask)
    cached_map(from_folder(tmp_path), lambda row: {"width": row["image"].width})
    cached_map(numbers(4), lambda row: {"m": row["n"]}, num_proc=2)
    assert {status.st_mode & 0o666 for status in entries(cache).values()} == {expected}
    assert stat.S_IMODE(cache.stat().st_mode) == mode


@pytest.mark.parametrize(("mode", "expected"), [(0o770, 0o660), (0o755, 0o600)], ids=oct)
def test_a_folder_that_is_the_remote_follows_the_same_rule(tmp_path, umask, mode, expected):
    umask(0o077)
    (remote := tmp_path / "remote").mkdir()
    remote.chmod(mode)
    dscache.set_remote(remote)
    cached_map(numbers(4), lambda row: {"m": row["n"] * 2})
    assert {status.st_mode & 0o666 for status in entries(remote).values()} == {expected}


def test_downloads_follow_a_shared_cache_and_nothing_outside_it_does(cache, tmp_path, umask):
    umask(0o077)
    cache.chmod(0o770)
    (tmp_path / "remote").mkdir()
    dscache.set_remote(tmp_path / "remote")
    for folder in (tmp_path / "private", cache):
        cached_map(numbers(4), lambda row: {"m": row["n"] * 2}, name="doubled", cache_dir=folder)
    assert last().rows_computed == 0
    dscache.save_to_disk(numbers(4), tmp_path / "saved")
    assert {status.st_mode & 0o666 for status in entries(cache).values()} == {0o660}
    assert {status.st_mode & 0o666 for status in entries(tmp_path).values()} == {0o600}

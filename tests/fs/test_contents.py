import os

import pytest
import xxhash

from dscache.fs import contents, stamps


@pytest.fixture
def opened(monkeypatch):
    """The files that were hashed. Stamps are trusted at once, so that no test waits for the clock."""
    paths, checksum = [], contents.checksum
    monkeypatch.setattr(contents, "checksum", lambda path: paths.append(path) or checksum(path))
    monkeypatch.setattr(contents, "settled", lambda status: True)
    return paths


@pytest.fixture
def paths(tmp_path):
    made = [tmp_path / f"{number}.txt" for number in range(40)]
    for path in made:
        path.write_text(path.name)
    return [str(path) for path in made]


def in_a_new_process(folder, paths, **options):
    contents._recent.clear()
    with contents.kept_in(folder, **options):
        return contents.digest_files(paths)


def expected(paths):
    return [xxhash.xxh3_128_hexdigest(os.path.basename(path).encode()) for path in paths]


def test_a_file_is_read_once_for_each_stamp(tmp_path, paths, opened):
    table = tmp_path / "digests"
    assert in_a_new_process(table, paths) == in_a_new_process(table, paths) == expected(paths)
    assert opened == paths
    os.utime(paths[3], (1, 1))
    assert in_a_new_process(table, paths) == in_a_new_process(table, paths) == expected(paths)
    assert opened == [*paths, paths[3]]


def test_an_edit_gives_another_digest(tmp_path, paths, opened):
    in_a_new_process(tmp_path / "digests", paths)
    (tmp_path / "0.txt").write_text("edited")
    assert in_a_new_process(tmp_path / "digests", paths)[0] == xxhash.xxh3_128_hexdigest(b"edited")


def test_what_is_no_regular_file_has_no_digest(tmp_path):
    assert contents.digest_files([str(tmp_path), str(tmp_path / "missing"), "a\0b"]) == [None, None, None]


def test_a_stamp_is_not_trusted_within_a_tick_of_the_clock(tmp_path, paths, opened, monkeypatch):
    monkeypatch.setattr(contents, "settled", lambda status: False)
    in_a_new_process(tmp_path / "digests", paths)
    assert contents.known_digests(paths, list(map(os.stat, paths))) == [None] * len(paths)


def test_many_small_additions_end_in_few_files(tmp_path, paths, opened, monkeypatch):
    monkeypatch.setattr(stamps, "_UNWRITTEN_ROWS", 1)
    monkeypatch.setattr(contents, "_FILES_IN_MEMORY", 7)
    in_a_new_process(tmp_path / "digests", paths)
    assert len(os.listdir(tmp_path / "digests")) <= 4
    assert in_a_new_process(tmp_path / "digests", paths) == expected(paths)
    assert opened == paths


def test_digests_learned_outside_a_cache_are_stored_in_it(tmp_path, paths, opened):
    contents.digest_files(paths)
    with contents.kept_in(tmp_path / "digests"):
        contents.digest_files(paths)
    in_a_new_process(tmp_path / "digests", paths)
    assert opened == paths


def test_two_writers_keep_each_others_rows(tmp_path, paths, opened):
    with contents.kept_in(tmp_path / "digests"):
        contents.digest_files(paths[:20])
        in_a_new_process(tmp_path / "digests", paths[20:])
    in_a_new_process(tmp_path / "digests", paths)
    assert opened == paths


def test_a_read_only_table_is_not_written(tmp_path, paths, opened):
    assert in_a_new_process(tmp_path / "digests", paths, read_only=True) == expected(paths)
    assert not (tmp_path / "digests").exists()


def test_a_damaged_table_never_gives_a_wrong_digest(tmp_path, paths, opened):
    in_a_new_process(tmp_path / "digests", paths)
    (segment,) = (tmp_path / "digests").iterdir()
    whole = segment.read_bytes()
    for at in range(0, len(whole), 13):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x55]) + whole[at + 1 :]):
            segment.write_bytes(damaged)
            assert in_a_new_process(tmp_path / "digests", paths, read_only=True) == expected(paths)


def test_the_digest_of_a_file_that_was_not_synced_reaches_no_table(tmp_path, paths):
    status = os.stat(paths[0])
    contents.remember(paths[0], status, expected(paths)[0], is_synced=False)
    with contents.kept_in(tmp_path / "digests"):
        assert contents.known_digests(paths[:1], [status]) == expected(paths)[:1]
    contents._recent.clear()
    with contents.kept_in(tmp_path / "digests"):
        assert contents.known_digests(paths[:1], [status]) == [None]


def test_an_arrow_file_is_synced_before_its_digest_is_kept(tmp_path, opened, monkeypatch):
    synced, path = [], tmp_path / "rows.arrow"
    path.write_text("rows")
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.append(os.fstat(descriptor).st_ino))
    in_a_new_process(tmp_path / "digests", [str(path)])
    assert synced == [path.stat().st_ino]

import filecmp
import importlib.metadata
import linecache
import os
import re
import shutil
from pathlib import Path
from unittest import mock

import datasets
import pytest
from support import last, numbers, picture

from dscache import cached_map, from_generator
from dscache.fs import contents
from dscache.observe.hooks import observe
from dscache.observe.reads import IN_DOUBT, Read, holds, read_file
from dscache.step.sources import generator


def point(link, target):
    Path(link).unlink(missing_ok=True)
    Path(link).symlink_to(target)


def test_a_data_file_may_be_named_like_a_lock(code, follows):
    code.write("uv.lock", "one")
    follows(lambda: Path("uv.lock").read_text(), lambda: code.write("uv.lock", "two"))


def test_a_lock_that_is_taken_is_no_input(code):
    from filelock import FileLock

    with observe() as reads, FileLock("work.lock"), open("own.lock", "a+"):
        pass
    assert [read for read in reads if read.kind != "written"] == []


@pytest.mark.parametrize(
    "read",
    [
        lambda: Path("latest/note.txt").resolve().read_text(),
        lambda: Path(os.path.realpath("current/note.txt")).read_text(),
        lambda: Path("latest").resolve().name,
        lambda: os.readlink("latest"),
        lambda: str(Path("latest").readlink()),
    ],
)
def test_each_link_on_the_way_counts(code, follows, read):
    code.write("v1/note.txt", "one")
    code.write("v2/note.txt", "two")
    point("latest", "v1")
    point("current", "latest")
    follows(read, lambda: point("latest", "v2"))


def test_a_file_that_becomes_a_link_counts_for_code_that_asks(code, follows):
    code.write("a.txt", "")
    code.write("b.txt", "")
    follows(lambda: Path("a.txt").is_symlink(), lambda: point("a.txt", "b.txt"))


def test_the_size_of_a_folder_entry_counts(code, follows):
    def total():
        with os.scandir("clips") as entries:
            return [(isinstance(it, os.DirEntry), it.stat().st_size, Path(it).name, it.is_file()) for it in entries]

    code.write("clips/a.bin", "1")
    follows(total, lambda: code.write("clips/a.bin", "22"), harmless=lambda: code.write("clips/a.bin", "2"))


def test_the_time_of_a_folder_entry_counts(code, follows):
    code.write("clips/a.bin", "1")
    follows(lambda: [it.stat().st_mtime for it in os.scandir("clips")], lambda: os.utime("clips/a.bin", (5, 5)))


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="elsewhere such a path is in doubt")
def test_a_path_from_an_open_folder_counts(code, follows):
    def read():
        for _, _, names, folder in os.fwalk("notes"):
            with open(os.open(names[0], os.O_RDONLY, dir_fd=folder)) as file:
                return file.read()
        return None

    code.write("notes/a.txt", "one")
    follows(read, lambda: code.write("notes/a.txt", "two"))


def test_another_home_folder_counts(code, follows, monkeypatch):
    for name in ("ann", "bo"):
        code.write(f"{name}/words.txt", name)
    monkeypatch.setenv("HOME", os.path.abspath("ann"))
    follows(lambda: Path("~/words.txt").expanduser().read_text(), lambda: monkeypatch.setenv("HOME", "bo"))


@pytest.mark.parametrize("auto_reload", [True, False])
def test_a_template_that_jinja_has_kept_counts(code, auto_reload):
    def rendered():
        loader = jinja2.Environment(loader=jinja2.FileSystemLoader("prompts"), auto_reload=auto_reload)
        loader.get_template("ask.txt").render()
        return cached_map(numbers(2), lambda row: {"out": loader.get_template("ask.txt").render()})["out"][0]

    jinja2 = pytest.importorskip("jinja2")
    code.write("prompts/ask.txt", "{% include 'part.txt' %}")
    code.write("prompts/part.txt", "one")
    assert (rendered(), rendered(), last().status) == ("one", "one", "hit"), str(last())
    code.write("prompts/part.txt", "three")
    assert rendered() == "three"


@pytest.mark.parametrize("whole", [os.path.abspath, lambda name: Path(name).resolve(), lambda name: Path.cwd() / name])
def test_a_path_that_is_made_from_the_working_folder_follows_it(code, follows, whole):
    for name in ("train", "test"):
        code.write(f"{name}/words.txt", name)
    os.chdir("train")
    follows(lambda: Path(whole("words.txt")).read_text(), lambda: os.chdir("../test"))


def test_the_login_that_a_client_finds_for_itself_does_not_count(code, monkeypatch):
    requests = pytest.importorskip("requests")
    monkeypatch.setenv("NETRC", str(code.write(".netrc", "machine 127.0.0.1 login ann password made-up")))
    with observe() as reads:
        assert requests.utils.get_netrc_auth("http://127.0.0.1/") == ("ann", "made-up")
    assert reads == []


def test_files_that_filecmp_has_compared_before_count(code, follows):
    code.write("a.txt", "one")
    code.write("b.txt", "one")
    filecmp.cmp("a.txt", "b.txt", shallow=False)
    follows(lambda: filecmp.cmp("a.txt", "b.txt", shallow=False), lambda: code.write("b.txt", "three"))


def test_lines_that_linecache_has_kept_count_and_are_in_doubt_once_old(code):
    path = str(code.write("words.txt", "one"))
    linecache.getline(path, 1)
    with observe() as reads:
        linecache.getline(path, 1)
        assert [read.digest for read in reads] == [read_file(path).digest]
    code.write("words.txt", "three")
    with observe() as reads:
        linecache.getline(path, 1)
    assert [read.digest for read in reads] == [IN_DOUBT]


def test_a_file_that_a_library_tests_for_and_then_overwrites_is_no_input(code):
    def draw(row):
        picture("preview.png", row["n"])
        return {"out": row["n"]}

    picture("preview.png", 9)
    cached_map(numbers(3), draw)
    cached_map(numbers(3), draw)
    assert last().status == "hit"


def test_a_dataset_that_the_function_loads_counts_by_its_source(code, follows, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", code.folder / "built")
    code.write("rows.jsonl", '{"n": 1}')
    follows(lambda: datasets.Dataset.from_json("rows.jsonl")[0], lambda: code.write("rows.jsonl", '{"n": 22}'))


def test_touched_files_are_read_once_and_not_on_every_hit(code, monkeypatch):
    def hashed_in_a_new_process():
        contents._recent.clear()
        hashed.clear()
        cached_map(numbers(5), lambda row: {"out": Path(f"{row['n']}.bin").read_text()})
        return sum(str(path).endswith(".bin") for path in hashed)

    hashed, checksum = [], contents.checksum
    monkeypatch.setattr(contents, "checksum", lambda path: hashed.append(path) or checksum(path))
    monkeypatch.setattr(contents, "settled", lambda status: True)
    paths = [code.write(f"{number}.bin", "data") for number in range(5)]
    hashed_in_a_new_process()
    for path in paths:
        os.utime(path, (1, 1))
    assert [hashed_in_a_new_process(), hashed_in_a_new_process(), last().status] == [5, 0, "hit"]


def test_a_read_from_another_machine_holds_by_content(code):
    read = read_file(code.write("a.txt", "one"))._replace(stamp="1:2:3:4")
    assert (read.name, holds(read)) == ("<project>/a.txt", True)


def test_a_pattern_that_was_stored_as_a_missing_file_does_not_hold_if_it_matches(code, monkeypatch):
    monkeypatch.setenv("HOME", str(code.write("parts/a.csv", "").parent))
    names = ("parts/*.csv", "~/a.csv", "parts/*.json", "~/b.csv")
    assert [holds(Read("file", name, "missing")) for name in names] == [False, False, True, True]


def test_a_kind_of_read_from_a_later_version_never_holds(code):
    assert not holds(Read("colour", "a.txt", "missing"))


def test_a_look_at_the_installed_packages_is_one_read_and_of_no_file(code):
    with observe() as reads:
        importlib.metadata.entry_points(group="none")
    assert [read[:2] for read in reads] == [("entry points", "none")]


def lines(files):
    for file in files:
        yield from ({"text": line} for line in Path(file).read_text().splitlines())


def generated(kind=str):
    return from_generator(lines, gen_kwargs={"files": [kind(Path(name).absolute()) for name in "ab"]})["text"][:]


@pytest.mark.parametrize("kind", [str, Path])
def test_a_generator_over_the_projects_files_hits_in_a_copy_and_checks_the_copys_files(code, monkeypatch, kind):
    code.write("a", "one")
    code.write("b", "two")
    generated(kind)
    monkeypatch.chdir(shutil.copytree(code.folder, code.folder.with_name("copy")))
    assert (generated(kind), last().status) == (["one", "two"], "hit")
    Path("b").write_text("three")
    assert (generated(kind), last().rows_computed) == (["one", "three"], 1)


def test_parts_that_are_stored_under_their_full_paths_still_hit(code):
    code.write("a", "one")
    code.write("b", "two")
    with mock.patch.object(generator, "_project_paths", lambda: re.compile("(?!)")):
        generated()
    assert (generated(), last().status) == (["one", "two"], "hit")

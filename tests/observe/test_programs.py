import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from support import last, numbers

from dscache import cached_map
from dscache.observe.hooks import observe

pytestmark = pytest.mark.skipif(os.name != "posix", reason="runs sh, cat and cp")


@pytest.mark.parametrize(
    "read",
    [
        lambda: subprocess.check_output(["cat", "notes/a b.txt"]),
        lambda: subprocess.run(["cat", Path("a b.txt")], cwd="notes", capture_output=True).stdout,
        lambda: subprocess.check_output(["dd", "if=notes/a b.txt", "status=none"]),
        lambda: subprocess.getoutput("cat <'notes/a b.txt' | sort"),
        lambda: subprocess.check_output(["sh", "-c", 'cat "notes/a b.txt"']),
        lambda: subprocess.getoutput("cat notes/*.txt"),
        lambda: subprocess.check_output(["grep", "-r", "o", "notes"]),
        lambda: os.system("grep -q one 'notes/a b.txt'"),
    ],
)
def test_a_file_that_a_command_names_counts(code, follows, read):
    code.write("notes/a b.txt", "one")
    follows(read, lambda: code.write("notes/a b.txt", "two"), harmless=lambda: code.write("other.txt", ""))


@pytest.mark.parametrize("program", ["bin/tool", "tool"])
def test_a_program_of_the_users_counts(code, follows, monkeypatch, program):
    monkeypatch.setenv("PATH", os.path.abspath("bin"), prepend=os.pathsep)
    code.write("bin/tool", "#!/bin/sh\necho one").chmod(0o755)
    follows(lambda: subprocess.check_output([program]), lambda: code.write("bin/tool", "#!/bin/sh\necho two"))


def test_a_variable_in_a_shell_line_counts(follows, monkeypatch):
    monkeypatch.setenv("BIRD", "owl")
    follows(lambda: subprocess.getoutput("echo $BIRD"), lambda: monkeypatch.setenv("BIRD", "swan"))


def test_installed_programs_the_working_folder_and_quoted_patterns_do_not_count(code):
    with observe() as reads:
        subprocess.run(["ls", ".", "..", "/"], capture_output=True)
        subprocess.getoutput("echo 'select * from t' \\*")
    assert reads == []


@pytest.mark.parametrize("left_over", [False, True])
def test_what_a_program_writes_is_no_input(code, left_over):
    def convert(row):
        subprocess.run(["cp", f"{row['n']}.txt", "out.txt"], check=True)
        return {"out": Path("out.txt").read_text()}

    for name in ("0", "1", "2", "out" if left_over else "other"):
        code.write(f"{name}.txt", name * 2)
    cached_map(numbers(3), convert)
    code.write("1.txt", "new")
    assert cached_map(numbers(3), convert)["out"][:] == ["00", "new", "22"]
    assert last().rows_computed == 1


@pytest.mark.parametrize("copy", [lambda: {**os.environ, "LC_ALL": "C"}, lambda: os.environ.copy()])
def test_a_copy_of_the_variables_for_a_program_counts_by_those_that_the_code_names(follows, monkeypatch, copy):
    def read():
        variables = copy()
        return subprocess.check_output(["echo", variables.get("BIRD", "owl")], env=variables)

    follows(read, lambda: monkeypatch.setenv("BIRD", "swan"), harmless=lambda: monkeypatch.setenv("UNRELATED", "1"))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("pool", [ProcessPoolExecutor, multiprocessing.Pool])
def test_a_file_that_a_task_for_another_process_names_counts(code, pool):
    code.write("a.txt", "one")
    with pool(1) as processes, observe() as reads:
        assert list(processes.map(Path.read_text, [Path("a.txt")])) == ["one"]
    assert [read.name for read in reads] == ["a.txt"]

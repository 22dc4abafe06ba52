"""Renames things at random in the key cases. Wherever the canonical digest stays the same, so must the output.

A rename may be partial, may swap two names, or may take a name that is in use, so that many of them are not harmless.
"""

import ast
import itertools
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keys.case_runner import BEFORE, load_cases
from keys.case_steps import ROWS

from dscache import keys

# A case that changes the process, or needs other files, cannot be run many times in this one.
CHANGES_THE_PROCESS = (
    *("builtins", "sys.", "os.", "register", "seed", "random", "time", "setlocale", "getcontext", "logging", "open("),
    *("csv", "calendar", "mimetypes", "codecs", "copyreg", "sqlite3", "thread", "subprocess", "while", "__main__"),
)
FIELDS = {ast.Name: "id", ast.arg: "arg", ast.FunctionDef: "name", ast.keyword: "arg", ast.ExceptHandler: "name"}
numbers = itertools.count()


def is_self_contained(case):
    text = case.text("main.py", BEFORE)
    if set(case.files) != {"main.py"} or any(word in text for word in CHANGES_THE_PROCESS):
        return False
    imported = {
        it.asname or it.name
        for node in ast.walk(ast.parse(text))
        for it in getattr(node, "names", ())
        if type(it) is ast.alias
    }
    lines = (line.replace("[", ".").replace("(", ".") for line in text.splitlines())
    return not any(line.partition(".")[0] in imported for line in lines)


TEXTS = [case.text("main.py", BEFORE) for case in load_cases() if is_self_contained(case)]


@st.composite
def renamed(draw):
    """A case's text before and after a rename, in the whole file or in one statement, and perhaps not in keywords."""
    before = draw(st.sampled_from(TEXTS))
    tree = ast.parse(before)
    scope = draw(st.sampled_from([tree, tree, *tree.body]))
    named = [node for node in ast.walk(scope) if getattr(node, FIELDS.get(type(node), ""), None)]
    bound = [it for it in named if not isinstance(getattr(it, "ctx", None), ast.Load) and type(it) is not ast.keyword]
    names = sorted({getattr(it, FIELDS[type(it)]) for it in bound} - {"fn"}) or ["nothing"]
    old, new = draw(st.sampled_from(names)), draw(st.sampled_from(["fresh", "fresh", "len", *names]))
    change = {old: new, new: old} if draw(st.booleans()) else {old: new}
    skips_keywords = draw(st.booleans())
    for node in named:
        if not (skips_keywords and type(node) is ast.keyword):
            name = getattr(node, FIELDS[type(node)])
            setattr(node, FIELDS[type(node)], change.get(name, name))
    for node in ast.walk(scope):
        if isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [change.get(name, name) for name in node.names]
    return ast.unparse(ast.parse(before)), ast.unparse(tree)


def outcome(code, text):
    """The canonical digest and the output of a project, or None if it cannot be imported."""
    sys.modules.pop("work", None)
    folder = code.folder / str(next(numbers))
    code.write(f"{folder.name}/work.py", text)
    sys.path.insert(0, str(folder))
    try:
        fn = __import__("work").fn
    except Exception:
        return None
    finally:
        sys.path.pop(0)
    digest = keys.describe(fn, {}).canonical_digests()[0]
    try:
        return digest, repr([fn(dict(row)) for row in ROWS])
    except Exception as error:
        return digest, type(error).__name__


@pytest.mark.parametrize("examples", [60, pytest.param(1000, marks=pytest.mark.slow)])
def test_no_rename_that_changes_the_output_keeps_the_canonical_digest(examples, code):
    harmless = []

    @settings(max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(renamed())
    def check(texts):
        before, after = (outcome(code, text) for text in texts)
        if before and after and before[0] == after[0]:
            assert before[1] == after[1], "\n\n".join(texts)
            harmless.append(texts[0] != texts[1])

    check()
    assert sum(harmless) > examples / 50, "hardly any rename is a hit, so this shows nothing"

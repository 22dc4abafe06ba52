"""Private names of `datasets` and IPython are used in one file each, and the installed versions still have them.

The names are found by reading the source, so a new use needs no new line here.
"""

import ast
import pkgutil
from functools import cache, reduce
from pathlib import Path

import datasets
import IPython
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import dscache

SOURCE = Path(dscache.__file__).parent
HF, SHELL = "tables/hf.py", "notebook/shell.py"
DOCUMENTED_MODULES = {"datasets", "datasets.table", "datasets.utils", "datasets.exceptions"}
DOCUMENTED_MODULES |= {"IPython", "IPython.display", "IPython.core.error", "IPython.core.magic"}
DOCUMENTED_ON_SHELL = {"events", "user_ns", "user_global_ns", "register_magics", "set_next_input", "run_line_magic"}
DOCUMENTED_ON_SHELL |= {"input_transformers_post", "transform_cell", "should_run_async", "ast_node_interactivity"}
PRIVATE_IPYTHON_TEXT = ("deduperreload", ".deduperreload")


@cache
def trees():
    return {path.relative_to(SOURCE).as_posix(): ast.parse(path.read_bytes(), path) for path in SOURCE.rglob("*.py")}


def chain(node):
    """`a.b.c` as ["a", "b", "c"]. Only the attributes are left if it starts with something other than a name."""
    if isinstance(node, ast.Attribute):
        return [*chain(node.value), node.attr]
    return [node.id] if isinstance(node, ast.Name) else [""]


def chains(tree):
    return [chain(node) for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def imports(tree, library):
    """Module, name and alias of each import from a library. The name is empty for a plain `import`."""
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(item.name, "", item.asname or item.name) for item in node.names]
        elif isinstance(node, ast.ImportFrom):
            found += [(node.module or "", item.name, item.asname or item.name) for item in node.names]
    return [entry for entry in found if entry[0].partition(".")[0] == library]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def undocumented_imports(tree, library):
    return {
        f"{module}.{name}"
        for module, name, _ in imports(tree, library)
        if module not in DOCUMENTED_MODULES or is_private(name)
    }


def asked_by_name(tree):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    lookups = (call.args[1] for call in calls if chain(call.func)[-1] in ("getattr", "hasattr", "setattr"))
    return {name.value for name in lookups if isinstance(name, ast.Constant)}


def has(root, path):
    try:
        reduce(getattr, path, pkgutil.resolve_name(root) if isinstance(root, str) else root)
    except (ImportError, AttributeError):
        return False
    return True


def missing_imports(tree, library):
    """What is imported and is gone, and what is gone from the modules and classes that are imported."""
    places = {alias: ".".join(filter(None, [module, name])) for module, name, alias in imports(tree, library)}
    paths = [[alias] for alias in places] + [names for names in chains(tree) if names[0] in places]
    return {".".join([places[alias], *rest]) for alias, *rest in paths if not has(places[alias], rest)}


@pytest.fixture(scope="module")
def dataset_attributes():
    data = datasets.Dataset.from_dict({"n": [1]})
    owners = data, data.data, data.to_iterable_dataset(), datasets.iterable_dataset
    owners += (data.to_iterable_dataset().map()._ex_iterable,)
    return {name for owner in owners for name in dir(owner)}


@pytest.fixture
def shell(tmp_path):
    config = Config(HistoryManager={"hist_file": ":memory:", "enabled": False})
    is_new = not InteractiveShell.initialized()
    yield InteractiveShell.instance(config=config, ipython_dir=str(tmp_path), user_ns={})
    if is_new:
        InteractiveShell.instance().restore_sys_module_state()
        InteractiveShell.clear_instance()


@pytest.mark.loads_torch
def test_datasets_still_has_the_private_names_that_dscache_uses(dataset_attributes):
    used = {names[-1] for names in chains(trees()[HF]) if is_private(names[-1]) and names[0] not in ("self", "cls")}
    gone = missing_imports(trees()[HF], "datasets") | (used - dataset_attributes)
    assert not gone, f"datasets {datasets.__version__} has moved {sorted(gone)}. Adapt {HF}."
    from dscache.tables.hf import NO_FORMAT

    assert "_fingerprint" in used
    assert set(NO_FORMAT) <= dataset_attributes, f"datasets {datasets.__version__} keeps formats elsewhere. Adapt {HF}."


@pytest.mark.loads_torch
def test_ipython_still_has_the_private_names_that_dscache_uses(shell):
    used = [names for names in chains(trees()[SHELL]) if names[0] == "shell"]
    gone = missing_imports(trees()[SHELL], "IPython") | {".".join(names) for names in used if not has(shell, names[1:])}
    assert used and not gone, f"IPython {IPython.__version__} has moved {sorted(gone)}. Adapt {SHELL}."


@pytest.mark.loads_torch
def test_autoreload_still_patches_functions_where_dscache_looks():
    if IPython.version_info < (9,):
        pytest.skip("autoreload patches single functions from IPython 9 on")
    advice = f"IPython {IPython.__version__} has changed autoreload. Adapt `autoreloaded_module` in {SHELL}."
    assert has("IPython.extensions.deduperreload.deduperreload", ["DeduperReloader"]), advice
    methods = vars(pkgutil.resolve_name("IPython.extensions.deduperreload.deduperreload.DeduperReloader")).values()
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    assert any("exec" in code.co_names and "ns" in code.co_varnames for code in codes), advice


@pytest.mark.loads_torch
def test_a_moved_name_is_noticed():
    tree = ast.parse("from datasets.table import Table, Gone\nfrom datasets import config as c\nc.MOVED, Table.slice")
    assert missing_imports(tree, "datasets") == {"datasets.table.Gone", "datasets.config.MOVED"}


def strays(home, find):
    return {file: sorted(found) for file, tree in trees().items() if file != home and (found := find(tree))}


@pytest.mark.loads_torch
def test_private_names_of_datasets_are_in_one_file(dataset_attributes):
    private = set(filter(is_private, dataset_attributes)) - {"_data"}  # xarray has one too.

    def find(tree):
        attributes = {names[-1] for names in chains(tree) if names[:-1] not in (["self"], ["cls"])}
        return undocumented_imports(tree, "datasets") | (private & (attributes | asked_by_name(tree)))

    assert strays(HF, find) == {}, f"Move these to {HF}."


@pytest.mark.loads_torch
def test_private_names_of_ipython_are_in_one_file(shell):
    undocumented = set(dir(shell)) - DOCUMENTED_ON_SHELL
    ours = {node.name for node in trees()[SHELL].body if isinstance(node, ast.FunctionDef)}

    def find(tree):
        attributes = {names[-1] for names in chains(tree) if names[-2].lstrip("_") in ("shell", "ipython")}
        texts = {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        found = (attributes & undocumented) - ours
        return found | undocumented_imports(tree, "IPython") | texts.intersection(PRIVATE_IPYTHON_TEXT)

    assert strays(SHELL, find) == {}, f"Move these to {SHELL}, or list them here if IPython documents them."

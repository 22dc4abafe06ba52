import importlib
import sys
import textwrap

import pytest

from dscache.keys.hash import custom
from dscache.keys.hash.aliases import ALIASES
from dscache.keys.walk.loaded import IN_GETTERS, IN_SLOTS


class Project:
    """A folder of modules that is on the path and is the working folder."""

    def __init__(self, folder):
        self.folder = folder

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")
        importlib.invalidate_caches()
        return path

    def load(self, text, name="work"):
        """Import `text` as a new module."""
        self.write(f"{name}.py", text)
        sys.modules.pop(name, None)
        return importlib.import_module(name)


@pytest.fixture
def code(tmp_path, monkeypatch):
    folder = tmp_path / "code"
    (folder / ".git").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hashers, loaded = dict(custom.REGISTERED), dict(sys.modules)
    yield Project(folder)
    for name, module in list(sys.modules.items()):
        is_new = module is not loaded.get(name)
        if is_new and str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    for table in (IN_SLOTS, IN_GETTERS, ALIASES):
        table.clear()
    custom.REGISTERED.clear()
    custom.REGISTERED.update(hashers)

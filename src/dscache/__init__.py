"""Row-level caching for Hugging Face datasets: never stale, never computed twice, never out of memory.

In a notebook, run `%load_ext dscache` and put `%%cached_map` on top of a cell. In Python, start at `cached_map`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dscache import keys as _keys  # noqa: F401  (It remembers the text of modules from here on.)
from dscache.code import modules as _modules
from dscache.display.report import Report
from dscache.errors import CacheMiss, DscacheError, UnhashableError
from dscache.notebook import shell as _shell

if TYPE_CHECKING:
    from dscache.api.diff import diff
    from dscache.api.folder import from_folder
    from dscache.api.generate import from_generator
    from dscache.api.map import cached_filter, cached_map, explain, preview
    from dscache.api.remote import set_remote
    from dscache.api.reroute import disable, enable
    from dscache.api.save import save_to_disk
    from dscache.keys import fingerprint, register_hasher
    from dscache.notebook.panel import panel
    from dscache.progress import history

__all__ = [
    "CacheMiss",
    "DscacheError",
    "Report",
    "UnhashableError",
    "cached_filter",
    "cached_map",
    "diff",
    "disable",
    "enable",
    "explain",
    "fingerprint",
    "from_folder",
    "from_generator",
    "history",
    "panel",
    "preview",
    "register_hasher",
    "save_to_disk",
    "set_remote",
]

_modules.patchers.append(_shell.autoreloaded_module)  # Also in a notebook that never loads the extension.

# Importing `datasets` takes a second, which `%load_ext` and the command line should not wait for.
_HOMES = {
    "api.map": ("cached_filter", "cached_map", "explain", "preview"),
    "api.diff": ("diff",),
    "progress": ("history",),
    "keys": ("fingerprint", "register_hasher"),
    "notebook.magics": ("load_ipython_extension", "unload_ipython_extension"),
    "notebook.panel": ("panel",),
    "api.reroute": ("disable", "enable"),
    "api.folder": ("from_folder",),
    "api.generate": ("from_generator",),
    "api.remote": ("set_remote",),
    "api.save": ("save_to_disk",),
    "tables.masked": ("_unpickle_block",),  # Pickled results call it by this name.
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"dscache.{home}"), name)
    raise AttributeError(f"module 'dscache' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

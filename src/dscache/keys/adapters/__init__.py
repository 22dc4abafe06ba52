"""Objects that pickle describes badly, slowly or not at all. Each is found by name, so nothing heavy is imported."""

from dscache.keys.adapters import arrow, clients, frames, images, numpy, sklearn, tokenizers, tools, torch, xarray  # noqa: F401
from dscache.keys.adapters.registry import Adapter, Tidier, find, find_tidiers, names_of
from dscache.keys.adapters.standard import global_generator

__all__ = [
    "Adapter",
    "Tidier",
    "clients",
    "find",
    "find_tidiers",
    "global_generator",
    "names_of",
]

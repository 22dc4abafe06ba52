"""Objects that pickle describes badly, slowly or not at all. Each is found by name, so nothing heavy is imported."""

from dscache.keys.hash.adapters import clients, dataframes, models, ndarrays, tools  # noqa: F401
from dscache.keys.hash.adapters.base import Adapter, Tidier, find, find_tidiers, names_of
from dscache.keys.hash.adapters.standard import global_generator

__all__ = [
    "Adapter",
    "Tidier",
    "clients",
    "find",
    "find_tidiers",
    "global_generator",
    "names_of",
]

"""Objects that pickle describes badly, slowly or not at all. Each is found by name, so nothing heavy is imported."""

from dscache.keys.hash.adapters import clients, dataframes, models, ndarrays, tools  # noqa: F401
from dscache.keys.hash.adapters.base import Adapter, Normalizer, find, find_normalizers, names_of
from dscache.keys.hash.adapters.standard import global_generator

__all__ = [
    "Adapter",
    "Normalizer",
    "clients",
    "find",
    "find_normalizers",
    "global_generator",
    "names_of",
]

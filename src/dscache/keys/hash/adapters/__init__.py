"""Adapters, which take apart the objects that pickle describes badly, slowly or not at all.

Each is found by the name of its class, so no library is imported for it.
"""

from dscache.keys.hash.adapters import clients, dataframes, models, ndarrays, tools  # noqa: F401
from dscache.keys.hash.adapters.base import INERT, Adapter, Normalizer, find, find_normalizers, names_of
from dscache.keys.hash.adapters.standard import global_generator

__all__ = [
    "INERT",
    "Adapter",
    "Normalizer",
    "clients",
    "find",
    "find_normalizers",
    "global_generator",
    "names_of",
]

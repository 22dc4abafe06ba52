"""Objects that pickle describes badly, slowly or not at all. Each is found by name, so nothing heavy is imported."""

import sys

from dscache.keys.adapters import arrow, clients, frames, images, numpy, tokenizers, tools, torch, xarray  # noqa: F401
from dscache.keys.adapters.registry import Adapter, find
from dscache.keys.adapters.standard import global_generator

__all__ = ["Adapter", "find", "global_generator", "settings_of"]


def settings_of(library: str) -> str:
    """Settings of the whole process that change what a library computes, where they are not the default."""
    module = sys.modules.get(library)
    if library == "decimal" and module:
        found = f"precision {module.getcontext().prec} {module.getcontext().rounding}"
    else:
        found = str(module.get_default_dtype()) if library == "torch" and module else ""
    return "" if found in ("precision 28 ROUND_HALF_EVEN", "torch.float32") else found

"""Tensors count by their values, on any device."""

from __future__ import annotations

import io
import sys
import zipfile
from collections import OrderedDict
from typing import Any

from dscache.keys.adapters.numpy import in_blocks
from dscache.keys.adapters.registry import adapts, inert, made_of, register, tidies
from dscache.keys.breakdown import Breakdown, streamed
from dscache.keys.slots import Absent

register(
    {
        "torch.Generator": lambda generator: made_of("generator", generator.get_state()),
        "torch.device": lambda _: Breakdown("device"),
    }
)


@adapts("torch.Tensor")
def _tensor(tensor: Any) -> Breakdown:
    torch = sys.modules["torch"]
    head, tensor = f"tensor {tensor.dtype} {tuple(tensor.shape)}", tensor.detach()
    if tensor.is_meta:
        return Breakdown(f"meta {head}")
    if tensor.is_quantized:
        return made_of(head, tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return made_of(f"{tensor.layout} {head}", sparse.indices(), sparse.values())
    blocks = in_blocks(tensor, lambda block: torch.empty(block.shape, dtype=block.dtype, device="cpu").copy_(block))
    return streamed(head, (block.reshape(-1).view(torch.uint8).numpy() for block in blocks))


@adapts("torch.ScriptModule")
def _script(module: Any) -> Breakdown:
    """By what it saves, without the places in the source that it came from."""
    with zipfile.ZipFile(io.BytesIO(module._c.save_to_buffer())) as archive:
        saved = [name for name in archive.namelist() if not name.endswith(("debug_pkl", "serialization_id"))]
        return streamed(f"script {saved}", map(archive.read, saved))


inert("torch.RemovableHandle")


@tidies("torch.Module")
def _hooks(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Hooks are numbered across the whole process. Those that transformers adds on first use only collect outputs."""
    tables = {name: table for name, table in state.items() if "_hooks" in name and isinstance(table, dict) and table}
    hooks = {number: hook for table in tables.values() for number, hook in table.items() if callable(hook)}
    kept = sorted(number for number, hook in hooks.items() if not _collects_outputs(hook))
    tidied: dict[str, Any] = {
        name: OrderedDict((kept.index(number), hook) for number, hook in table.items() if number in kept)
        for name, table in tables.items()
        if table.keys() <= hooks.keys()
    }
    return tidied | dict.fromkeys(state.keys() & {"_output_capturing_hooks_installed"}, Absent)


def _collects_outputs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.utils.output_capturing")

"""Tensors count by their values, on any device."""

from __future__ import annotations

import io
import sys
import zipfile
from typing import Any

from dscache.keys.adapters.numpy import in_blocks
from dscache.keys.adapters.registry import adapts, made_of, register
from dscache.keys.breakdown import Breakdown, streamed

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

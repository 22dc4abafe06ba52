"""Adapters for torch, tokenizers, transformers and scikit-learn. A tensor counts by its values, on any device."""

from __future__ import annotations

import copy
import io
import json
import os
import sys
import zipfile
from array import array as packed
from collections import OrderedDict
from typing import Any

from dscache.keys.hash.adapters.base import adapts, inert, made_of, normalizes, register, without
from dscache.keys.hash.adapters.ndarrays import in_blocks
from dscache.keys.hash.breakdown import Breakdown, Kind, attributes, reduced, streamed
from dscache.keys.hash.slots import Absent

_COUNTERS = slice(7, 11)  # Where a tree's pickled state counts the work of its queries.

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
    """Hash a `torch.jit` module by what it saves, without the source positions in that."""
    with zipfile.ZipFile(io.BytesIO(module._c.save_to_buffer())) as archive:
        saved = [name for name in archive.namelist() if not name.endswith(("debug_pkl", "serialization_id"))]
        return streamed(f"script {saved}", map(archive.read, saved))


inert("torch.RemovableHandle")


@normalizes("torch.Module")
def _hooks(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Renumber a module's hooks, whose ids are counted across the whole process.

    The hooks that transformers adds on first use only collect outputs, and are left out.
    """
    tables = {name: table for name, table in state.items() if "_hooks" in name and isinstance(table, dict) and table}
    hooks = {number: hook for table in tables.values() for number, hook in table.items() if callable(hook)}
    kept = sorted(number for number, hook in hooks.items() if not _collects_outputs(hook))
    replaced: dict[str, Any] = {
        name: OrderedDict((kept.index(number), hook) for number, hook in table.items() if number in kept)
        for name, table in tables.items()
        if table.keys() <= hooks.keys()
    }
    return replaced | dict.fromkeys(state.keys() & {"_output_capturing_hooks_installed"}, Absent)


@adapts("accelerate.AlignDevicesHook")
def _moving_hook(hook: Any) -> Breakdown:
    """Hash a hook that moves weights between devices as it is after a call, and without addresses in memory."""
    after: dict[str, Any] = {"tied_params_map": {}} if getattr(hook, "tied_params_map", None) else {}
    after |= {"input_device": sys.modules["torch"].device("cpu")} if hook.io_same_device else {}
    return without(hook, **after, **({"tied_pointers_to_remove": set()} if hook.offload else {}))


@normalizes("bitsandbytes.Linear8bitLt")
def _quantized_layer(layer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Count a layer with 8-bit weights as it is after a call, which moves their scales, but without scratch data."""
    used, own = copy.copy(state["state"]), getattr(layer.weight, "SCB", None)
    scales = used.SCB if own is None else own
    for name in ("CB", "SCB", "CxB", "idx", "subB"):
        vars(used).pop(name, None)
    if scales is not None and not used.has_fp16_weights:
        used.CB, used.SCB = layer.weight, scales
    used.is_training = state["training"]
    return {"state": made_of("instance", type(used), **dict(sorted(vars(used).items())))._replace(kind=Kind.LIBRARY)}


def _collects_outputs(hook: Any) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("transformers.utils.output_capturing")


register(
    {
        "transformers.Pipeline": lambda pipeline: without(pipeline, "call_count"),
    }
)


@adapts("tokenizers.Tokenizer")
def _tokenizer(tokenizer: Any) -> Breakdown:
    return made_of("tokenizer", _vocabulary(tokenizer), truncation=tokenizer.truncation, padding=tokenizer.padding)


def _vocabulary(tokenizer: Any) -> Breakdown:
    names = ("model", "normalizer", "pre_tokenizer", "post_processor", "decoder")
    stages = {name: stage.__getstate__() for name in names if (stage := getattr(tokenizer, name)) is not None}
    if type(tokenizer.model).__name__ == "Unigram":  # Its scores lose their last digit on the way to a worker.
        model = json.loads(stages["model"])
        pieces, scores = zip(*model.pop("vocab"))
        stages["model"] = model, pieces, packed("f", scores)
    added = {index: token.__getstate__() for index, token in sorted(tokenizer.get_added_tokens_decoder().items())}
    return made_of("vocabulary", added, tokenizer.encode_special_tokens, **stages)


@adapts("transformers.PreTrainedTokenizerBase")
def _wrapped_tokenizer(tokenizer: Any) -> Breakdown:
    backend: Any = attributes(tokenizer).get("_tokenizer")
    volatile = ["deprecation_warnings", "cache", "tokens_trie", "init_kwargs", "files_loaded"]
    if not hasattr(backend, "get_added_tokens_decoder"):
        return without(tokenizer, *volatile)
    sources = [
        name for name in attributes(tokenizer) if name.endswith("_file") or name.startswith(("_vocab", "_merges"))
    ]
    return without(tokenizer, *volatile, *sources, _tokenizer=_vocabulary(backend))


@normalizes("transformers.PreTrainedTokenizerBase")
def _unused_tokenizer(tokenizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Normalize a tokenizer, so that its backend's truncation and padding count only if code names the backend.

    Each call of the tokenizer sets both afresh.
    """
    backend = attributes(tokenizer).get("_tokenizer")
    limits = getattr(backend, "truncation", None), getattr(backend, "padding", None)
    return _folder(tokenizer, state) | ({"backend_tokenizer": limits} if any(limits) else {})


@normalizes(
    "transformers.PreTrainedModel",
    "transformers.PreTrainedConfig",
    "transformers.PretrainedConfig",
)
def _folder(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Leave out the folder that a model was loaded from, as its content is hashed. A name on the Hub stays."""
    return {name: "" for name in ("name_or_path", "_name_or_path") if _is_folder(str(state.get(name, "")))}


def _is_folder(name: str) -> bool:
    return os.path.isabs(name) or name.startswith(".") or name.count("/") > 1 or os.path.isdir(name)


@normalizes("sklearn.BaseSearchCV")
def _scores(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Leave the timings out of a parameter search's results."""
    results = state.get("cv_results_")
    return {"cv_results_": {name: results[name] for name in results if not name.endswith("_time")}} if results else {}


@normalizes("scipy._cs_matrix")
def _sparse(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    return {name: Absent for name in state if name.startswith("_has_")}  # What it has found out about its indices.


@adapts("sklearn.KDTree", "sklearn.BallTree")
def _tree(tree: Any) -> Breakdown:
    """Hash a nearest-neighbour tree without its counters of queries."""
    maker, state, *rest = reduced(tree)[1]
    unused = [*state]
    unused[_COUNTERS] = [0 if type(part) is int else part for part in state[_COUNTERS]]
    return made_of("instance", type(tree), maker, tuple(unused), *rest)._replace(kind=Kind.LIBRARY)

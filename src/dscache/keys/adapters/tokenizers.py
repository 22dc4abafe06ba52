"""The tokenizers of `tokenizers` and `transformers`, and pipelines."""

from __future__ import annotations

import json
import os
from array import array as packed
from typing import Any

from dscache.keys.adapters.registry import adapts, made_of, register, tidies, without
from dscache.keys.breakdown import Breakdown, attributes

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


@tidies("transformers.PreTrainedTokenizerBase")
def _unused_tokenizer(tokenizer: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Each call sets the backend's truncation and padding afresh, so they count only if code names the backend."""
    backend = attributes(tokenizer).get("_tokenizer")
    limits = getattr(backend, "truncation", None), getattr(backend, "padding", None)
    return _folder(tokenizer, state) | ({"backend_tokenizer": limits} if any(limits) else {})


@tidies(
    "transformers.PreTrainedModel",
    "transformers.PreTrainedConfig",
    "transformers.PretrainedConfig",
)
def _folder(_: Any, state: dict[str, Any]) -> dict[str, Any]:
    """All that came from the folder is loaded. A name on the Hub stays, as it is the same everywhere."""
    return {name: "" for name in ("name_or_path", "_name_or_path") if _is_folder(str(state.get(name, "")))}


def _is_folder(name: str) -> bool:
    return os.path.isabs(name) or name.startswith(".") or name.count("/") > 1 or os.path.isdir(name)

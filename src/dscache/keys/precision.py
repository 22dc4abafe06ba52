"""The precision of torch's float32 arithmetic, which has an old and a new way to set it.

Once the new one has been used, torch may refuse to answer in the old one's terms.
"""

from __future__ import annotations

from contextlib import suppress
from operator import attrgetter
from typing import Any

_LEVELS = ("highest", "high", "medium")
# Below `torch.backends`, in the order of setting: each decides those after it.
BACKEND_DEFAULTS = {
    "cudnn.allow_tf32": True,
    "fp32_precision": "none",
    "cudnn.fp32_precision": "none",
    **dict.fromkeys(("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"), "tf32"),
    **{f"{it}.fp32_precision": "none" for it in ("cuda.matmul", "mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")},
    **dict.fromkeys(("cudnn.enabled", "mkldnn.enabled"), True),
    **{f"cuda.matmul.allow_{it}_reduced_precision_reduction": True for it in ("fp16", "bf16")},
}


def of_products(torch: Any) -> dict[str, str]:
    """The precision of matrix products: torch's one word for it, or else that of each backend."""
    with suppress(RuntimeError):
        return {"": torch.get_float32_matmul_precision()}
    now = of_backends(torch)
    return {"": ", ".join(f"{now.get(f'{it}.matmul.fp32_precision')} for {it}" for it in ("cuda", "mkldnn"))}


def set_for_products(torch: Any, _: str, level: str) -> None:
    """A precision that has no one word is set with the backends, afterwards."""
    torch.set_float32_matmul_precision(level if level in _LEVELS else _LEVELS[0])


def of_backends(torch: Any) -> dict[str, Any]:
    """Without those that this version of torch lacks, or refuses to tell."""
    found = {}
    for path in BACKEND_DEFAULTS:
        with suppress(AttributeError, RuntimeError):
            found[path] = attrgetter(path)(torch.backends)
    return found


def set_for_backend(torch: Any, path: str, value: Any) -> None:
    owner, _, name = f"backends.{path}".rpartition(".")
    setattr(attrgetter(owner)(torch), name, value)

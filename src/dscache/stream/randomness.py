"""Finds out whether calls draw random numbers, from a global generator or from one that has no seed."""

from __future__ import annotations

import os
import random
import sys
from types import FrameType, ModuleType
from typing import Any

from dscache.code.origin import is_user_code
from dscache.observe import wrappers

_PASSING_ON = frozenset({"random", "secrets", "uuid"})  # Modules that get entropy for their caller.
_unseeded_draws = 0


def generator_states() -> dict[str, object]:
    """The state of each global generator, and how often one without a seed has been used under `note_unseeded`."""
    states: dict[str, object] = {"random": random.getstate(), "unseeded": _unseeded_draws}
    if numpy := sys.modules.get("numpy.random"):
        state = numpy.get_state(legacy=False)
        inner = [it.tobytes() if hasattr(it, "tobytes") else it for it in state.pop("state").values()]
        states["numpy"] = inner, str(state)
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        assert torch
        states["torch"] = torch.get_rng_state().numpy().tobytes()
        if torch.cuda.is_initialized():
            states["cuda"] = [state.numpy().tobytes() for state in torch.cuda.get_rng_state_all()]
    return states


def has_drawn(before: dict[str, object], after: dict[str, object]) -> bool:
    """Whether anything was drawn between two results of `generator_states`."""
    return any(after[name] != state for name, state in before.items())


def note_unseeded() -> None:
    """Count the uses of the system's entropy until the enclosing `watching` block ends."""
    _wrap(os, "urandom")
    _wrap(random, "_urandom")  # Behind `SystemRandom`, `secrets`, and numpy's generators without a seed.
    wrappers.wrap(random, "Random.seed", _noting_no_seed)


def _wrap(module: ModuleType, name: str) -> None:
    def make(plain: wrappers.Function) -> wrappers.Function:
        def urandom(size: int) -> Any:
            _count(sys._getframe(1))
            return plain(size)

        return urandom

    wrappers.wrap(module, name, make)


def _noting_no_seed(plain: wrappers.Function) -> wrappers.Function:
    def seed(self: Any, a: Any = None, *args: Any, **kwargs: Any) -> Any:
        if a is None:
            _count(sys._getframe(1))
        return plain(self, a, *args, **kwargs)

    return seed


def _count(frame: FrameType) -> None:
    """Count a use of entropy, unless a library only wants a unique name, as for a request or a temporary file."""
    global _unseeded_draws
    wants_generator = False
    while frame.f_back and frame.f_globals.get("__name__") in _PASSING_ON:
        wants_generator = frame.f_code.co_name in ("getrandbits", "__init__") and frame.f_globals is vars(random)
        frame = frame.f_back
    if is_user_code(frame) or (wants_generator and frame.f_globals.get("__name__") != "tempfile"):
        _unseeded_draws += 1

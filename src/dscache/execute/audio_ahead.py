"""Lets an audio decoder answer from samples that were decoded ahead. A decoder does its work only when it is asked.

Decoding leaves state in a decoder, which changes the next samples slightly. So one that has worked ahead serves only a
function whose first request is for all samples, and is opened anew for any other.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from datasets import Audio

_SAMPLE_BYTES = 4
_AHEAD, _LISTENER = "_dscache_ahead", "_dscache_listener"


def estimate_bytes(decoder: Any, feature: Audio) -> int:
    """The memory that all of a decoder's samples will take. Raises TypeError if its file does not say."""
    about = decoder.metadata
    rate, channels = feature.sampling_rate or about.sample_rate, about.num_channels
    return int(_SAMPLE_BYTES * about.duration_seconds * rate * channels)


def with_all_decoded(decoder: Any, reopen: Callable[[], Any]) -> Any:
    """Decode all samples now, for a decoder that is going to be watched."""
    vars(decoder)[_AHEAD] = decoder.get_all_samples(), reopen
    return decoder


def watch(decoder: Any, listener: Callable[[int], None]) -> None:
    """Tell `listener` the bytes of a decoder's samples, if the first request that it gets is for all of them."""
    vars(decoder)[_LISTENER] = listener
    decoder.__class__ = _watched(decoder.__class__)


@cache
def _watched(plain: Any) -> type:
    """A subclass whose instances become plain ones at their first request."""

    def get_samples_played_in_range(self: Any, start_seconds: float = 0.0, stop_seconds: float | None = None) -> Any:
        if start_seconds == stop_seconds:  # That decodes nothing. `datasets` asks so for the rate.
            return plain.get_samples_played_in_range(self, start_seconds, stop_seconds)
        self.__class__ = plain
        listener, (ahead, reopen) = vars(self).pop(_LISTENER), vars(self).pop(_AHEAD, (None, None))
        if start_seconds == 0 and stop_seconds is None:
            found = self.get_samples_played_in_range() if ahead is None else ahead
            listener(_SAMPLE_BYTES * found.data.numel())
            return found
        if reopen:
            vars(self).update(vars(reopen()), metadata=self.metadata)
        return self.get_samples_played_in_range(start_seconds, stop_seconds)

    members = {"get_samples_played_in_range": get_samples_played_in_range, "__module__": plain.__module__}
    return type(plain.__name__, (plain,), members)

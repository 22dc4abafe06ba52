"""Caches `map` and `filter` of an `IterableDataset`, call by call, while it is iterated. Start at `passes.py`."""

from dscache.stream.passes import Pass, cached_stream, explain_stream
from dscache.stream.step import StreamStep, stream_step

__all__ = ["Pass", "StreamStep", "cached_stream", "explain_stream", "stream_step"]

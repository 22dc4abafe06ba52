"""Caches `map` and `filter` of an `IterableDataset`, call by call, while it is iterated. Start at `reader.py`."""

from dscache.stream.entry import cached_stream, explain_stream
from dscache.stream.step import StreamStep, stream_step

__all__ = ["StreamStep", "cached_stream", "explain_stream", "stream_step"]

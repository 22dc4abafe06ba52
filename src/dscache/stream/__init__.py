"""Streaming rows to disk: `from_generator` and `save_to_disk`."""

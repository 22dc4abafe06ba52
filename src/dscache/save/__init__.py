"""Writes datasets for `save_to_disk`, and on a later save rewrites only the shards that changed. Start at `flow.py`."""

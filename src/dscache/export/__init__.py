"""Saved datasets: the shards and folders that `save_to_disk` writes."""

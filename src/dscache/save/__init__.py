"""Saved datasets: the shards and folders that `save_to_disk` writes. `flow.py` reads as the summary of a save."""

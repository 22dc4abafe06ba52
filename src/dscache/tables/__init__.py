"""Tools for Arrow tables and `datasets` features that know nothing of steps or caches: reading rows, hashing,
converting values, and media.

Start at `view.py` for reading, and at `encode.py` for writing.
"""

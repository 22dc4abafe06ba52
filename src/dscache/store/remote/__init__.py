"""A copy of the cache at an fsspec URL, which outlives the machine. `docs/remote.md` describes it.

Steps always work on the local folder. The remote has no locks: its chunks never change, and a race only repeats work.
"""

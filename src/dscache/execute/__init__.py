"""Makes a step's missing calls, in this process or on workers, and commits their outputs as chunks.

Start at `execution.py`. This file imports nothing, so that `workers/pack.py` can be loaded without `datasets`.
"""

"""Makes calls on other processes, threads or machines.

`schedule.py` hands out tasks to a back end: `process_pool.py`, `thread_pool.py` or `cluster.py`. This file imports
nothing, so that `pack.py` can be loaded without `datasets`.
"""

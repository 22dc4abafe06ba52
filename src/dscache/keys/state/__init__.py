"""Finds out whether a function changes what it captured, so that its calls depend on each other. Start at `rules.py`.

Three kinds of change are not state: `loaded_once` (with `getters`, for `functools` caches), `set_up` and `bookkeeping`.
The entries of `tables` are loaded once too, and `pacing` leaves rate limiters out of the key.
`watcher` applies them while a step runs.
"""

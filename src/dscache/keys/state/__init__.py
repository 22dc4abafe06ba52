"""Finds out whether a function changes what it captured, so that its calls depend on each other. Start at `rules.py`.

Three kinds of change are not state: `loaded_once` (with `getters`, for `functools` caches), `set_up` and `bookkeeping`.
`watcher` applies them while a step runs.
"""

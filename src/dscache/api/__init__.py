"""The functions that users call.

Each checks its arguments, and hands the work to `run`, `save`, `folder` or `diffs`.
"""

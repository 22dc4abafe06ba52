"""Checks that make calls only to compare their outputs. `recompute.py` has what they share."""

"""Takes rows from other versions of a step. `donor.py` has the one way in which that is done."""

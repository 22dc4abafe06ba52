"""Follows a step's function to the code and values that it reaches. Start at `walker.py`.

`graph` holds what was found and makes the key of it. `members` and `configs` decide how much of a class, module or
config counts.
"""

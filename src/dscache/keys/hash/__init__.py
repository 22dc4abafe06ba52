"""Hashes a value by its content, the same in every process. Start at `hasher.py`.

`objects` chooses how each class comes apart into a `Breakdown`. `adapters/` has the classes that need a way of their
own, and `normalize` leaves out what use has changed in a library's object.
"""

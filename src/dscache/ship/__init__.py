"""Sends a function to a worker as the code and values that were hashed."""

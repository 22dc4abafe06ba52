"""Loads a folder of media files as a dataset for `from_folder`, and says what became of every file.

Start at `load.py`.
"""

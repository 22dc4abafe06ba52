"""A folder of media files as a dataset that accounts for every file. Start at `load.py`."""

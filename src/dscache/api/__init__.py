"""The functions that users call. They check their arguments and hand a step to `run`, or a save to `export`."""

"""Where the rows of a step come from: a dataset, a generator or a folder."""

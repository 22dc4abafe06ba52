"""Where the input of a step comes from, a dataset or a generator's arguments, and how its calls are numbered."""

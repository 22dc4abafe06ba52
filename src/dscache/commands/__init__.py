"""The commands that the terminal, `%dscache` and the panel share. Each returns an `Answer`, and prints nothing."""

"""What IPython sees: the magics, the hook that follows reloads, the verdict and the panel."""

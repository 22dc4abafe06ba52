"""The notebook interface: the magics, the hook that follows reloads, the verdict and the panel."""

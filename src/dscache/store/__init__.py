"""The cache folder: chunks, manifests, locks, history and clean-up. `docs/format.md` describes it."""

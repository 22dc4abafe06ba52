"""Row-level caching for Hugging Face datasets."""

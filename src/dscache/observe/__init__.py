"""What a call reads while it runs: files, listings, variables and modules."""

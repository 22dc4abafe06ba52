"""File systems: writing files safely, the digests of their contents, URLs, and the one client for object storage."""

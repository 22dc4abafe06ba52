"""Files and object storage: safe writes, digests of file contents, URLs, and the one fsspec client."""

"""What a call reads while it runs: files, listings, variables and modules.

`hooks` switches the watching on. `files`, `native`, `caches`, `databases`, `programs`, `settings` and `imports` each
know one way of reading, and tell a `recorder`, which keeps `reads`. `credit` decides which calls depend on each.
"""

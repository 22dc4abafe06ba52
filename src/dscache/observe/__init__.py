"""Records what a call reads while it runs: files, listings, variables, modules and packages. Start at `hooks.py`.

`hooks` switches the watching on. `file_access`, `native`, `databases`, `programs`, `settings`, `imports`, `plugins` and
`clock` each know one way of reading, and tell the call's `recorder`. `reads` checks a stored read again, and
`attribution` decides which calls depend on it.
"""

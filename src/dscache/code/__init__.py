"""The user's code: where it comes from, its text and bytecode, its modules, and the secrets in it."""

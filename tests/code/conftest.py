from keys.conftest import code  # noqa: F401

import pytest
from keys.conftest import code  # noqa: F401
from support import last, numbers

from dscache import cached_map


@pytest.fixture
def follows(code):  # noqa: F811
    """Checks that a step which returns `read()` hits until `edit()`, and then gives what a plain call gives."""

    def check(read, edit, *, harmless=None):
        def step():
            return cached_map(numbers(1), lambda row: {"out": repr(read())})["out"][0]

        before = step()
        if harmless:
            harmless()
        assert (step(), last().status) == (before, "hit"), str(last())
        edit()
        assert step() == repr(read()) != before
        assert (step(), last().status) == (repr(read()), "hit"), str(last())

    return check

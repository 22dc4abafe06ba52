from itertools import count

import pytest
from machines import Machine

import dscache
from dscache.store.remote.connection import Remote


@pytest.fixture
def remote(tmp_path):
    """A plain folder, as on a mounted drive."""
    dscache.set_remote(tmp_path / "drive")
    return tmp_path / "drive"


@pytest.fixture
def machine(tmp_path):
    """Makes machines with empty caches."""
    numbers = count()
    return lambda: Machine(tmp_path / f"machine-{next(numbers)}")


@pytest.fixture
def requests(monkeypatch):
    """The name in each request."""
    names, at = [], Remote._at
    monkeypatch.setattr(Remote, "_at", lambda remote, name: (names.append(name), at(remote, name))[1])
    return names

"""The credentials in a storage URL and in the options of its driver."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from dscache.code.secrets import is_secret_name

_LOGIN = re.compile(r"(?<=://)([^/:@]*:.*|[^/]*)@")  # A secret key may hold a slash.
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+:[/:]")  # One letter is a drive.


def as_url(place: str) -> str | None:
    """None for a path. A URL that has been through `Path` has lost a slash, and gets it back."""
    if not _SCHEME.match(place):
        return None
    return place if "://" in place else place.replace(":/", "://", 1)


def login_of(url: str) -> tuple[str, str] | None:
    """The user and the password."""
    found = _LOGIN.search(url.partition("?")[0])
    user, _, password = found[1].partition(":") if found else ("", "", "")
    return (unquote(user), unquote(password)) if password else None


def shown_url(url: str) -> str:
    """Without its login and its query."""
    return _LOGIN.sub("", url).split("?")[0].rstrip("/")


def secrets_of(url: str, options: Mapping[str, Any]) -> list[str]:
    """What to hide in a driver's messages. The longest come first, since one may hold another."""
    return sorted({*_secrets_of_url(url), *_secrets_of_options(options)}, key=len, reverse=True)


def _secrets_of_url(url: str) -> Iterator[str]:
    address, _, query = url.partition("?")
    for login in _LOGIN.findall(address):
        password = login.partition(":")[2] or login
        yield from filter(None, (login, password, unquote(password)))
    yield from _secrets_of_options(dict(parse_qsl(query)))


def _secrets_of_options(options: Mapping[str, Any], is_secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = is_secret or is_secret_name(str(name)) or name in ("connection_string", "sig")
        if isinstance(value, Mapping):
            yield from _secrets_of_options(value, hidden)
        elif isinstance(value, str) and value and hidden:
            yield value

"""Telling URLs from local paths, and finding the credentials in a URL so that they are never shown."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, unquote

from dscache.display.secrets import is_secret_name

_LOGIN = re.compile(r"(?<=://)([^/:@]*:.*|[^/]*)@")  # A secret key may hold a slash.
_SCHEME = re.compile(r"[A-Za-z][\w+.-]+:[/:]")  # A single letter before the colon is a Windows drive.
_SLASH_BEFORE_DRIVE = re.compile(r"^/(?=[A-Za-z]:)")
_SCHEME_IN_PATH = re.compile(r"(\w{2,}):[/\\]")


def has_scheme(text: str) -> bool:
    """Whether the text is any kind of URL, `file://` included. A colon alone, as in `run-12:30`, makes no URL."""
    return "://" in text


def is_url(path: str) -> bool:
    """Whether a path is a URL that needs an fsspec driver. A `file://` URL does not."""
    return has_scheme(path) and not path.startswith("file://")


def local_path(path: str) -> str:
    """A local path or a `file://` URL, as `open` takes it."""
    if not path.startswith("file://"):
        return path
    path = path.removeprefix("file://")
    return _SLASH_BEFORE_DRIVE.sub("", path) if sys.platform == "win32" else path


def as_url(text: str) -> str | None:
    """The URL that a setting holds, or None if it holds a path. Restores the slash that `Path` drops from `://`."""
    if not _SCHEME.match(text):
        return None
    return text if has_scheme(text) else text.replace(":/", "://", 1)


def protocol_in_path(path: str) -> str | None:
    """The fsspec protocol that a path starts with, as `s3` in `s3:/bucket`, which is what `Path` makes of a URL."""
    from fsspec import available_protocols

    found = _SCHEME_IN_PATH.match(path)
    return found[1] if found and found[1] in available_protocols() else None


def login_of(url: str) -> tuple[str, str] | None:
    """The user name and the password in a URL, or None if it has no password."""
    found = _LOGIN.search(url.partition("?")[0])
    user, _, password = found[1].partition(":") if found else ("", "", "")
    return (unquote(user), unquote(password)) if password else None


def shown_url(url: str) -> str:
    """A URL without its login and its query, either of which may hold a credential."""
    return _LOGIN.sub("", url).split("?")[0].rstrip("/")


def secrets_of(url: str, options: Mapping[str, Any]) -> list[str]:
    """The credentials in a URL and in its driver's options. The longest come first, since one may contain another."""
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

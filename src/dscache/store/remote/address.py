"""Where a remote is, and how its fsspec driver is set up."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dscache.code.secrets import redact
from dscache.code.urls import as_url, login_of, secrets_of, shown_url

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_BUCKET_STORES = {*_EXTRAS, "abfs", "abfss", "az"}
_S3_RETRIES = {"total_max_attempts": 2}  # With its usual five, the driver takes 8 s to say that a server is down.


@dataclass(frozen=True, eq=False, repr=False)
class Address:
    """`url` and `options` may hold credentials. `str(address)` does not."""

    url: str
    options: Mapping[str, Any]
    read_only: bool

    @classmethod
    def of(
        cls, place: str, options: Mapping[str, Any] | None = None, *, read_only: bool = False, start: str = ""
    ) -> Address:
        url = as_url(place) or os.path.abspath(os.path.join(start, os.path.expanduser(place)))
        return cls(url, dict(options or {}), read_only)

    def __repr__(self) -> str:
        return shown_url(self.url) if "://" in self.url else self.url

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0].partition("::")[0] if "://" in self.url else "file"

    @property
    def identity(self) -> list[object]:
        """What tells it from other remotes, without credentials. One URL may name a bucket on several servers."""
        endpoints = sorted(value for name, value in os.environ.items() if "ENDPOINT_URL" in name)
        return [str(self), redact(repr([self.options, endpoints]), secrets_of(self.url, self.options))]

    @property
    def has_folders(self) -> bool:
        return self.protocol not in _BUCKET_STORES

    def missing_driver(self) -> str | None:
        """What to do if the driver cannot be imported."""
        from fsspec import get_filesystem_class

        try:
            get_filesystem_class(self.protocol)
        except ImportError as error:
            extra = _EXTRAS.get(self.protocol)
            return f'its driver is missing, which the extra "dscache[{extra}]" installs' if extra else str(error)
        except ValueError:
            return f"fsspec knows no protocol {self.protocol!r}"
        return None

    def open(self) -> tuple[Any, str]:
        """A file system of its own, and the remote's path in it."""
        from fsspec.core import url_to_fs

        url, options = self.url, {**self.options, "skip_instance_cache": True}
        if _EXTRAS.get(self.protocol) == "s3":
            options["config_kwargs"] = {"retries": dict(_S3_RETRIES), **self._s3_config()}
            if login := login_of(url):  # The driver would take it for a part of the bucket's name.
                url, options = shown_url(url), {"key": login[0], "secret": login[1], **options}
        files, root = url_to_fs(url, **options)
        return files, root.rstrip("/")

    def _s3_config(self) -> dict[str, Any]:
        from fsspec.config import conf

        return {**conf.get("s3", {}).get("config_kwargs", {}), **self.options.get("config_kwargs", {})}

    def cause(self, error: BaseException) -> str:
        """A driver's error, which may quote a credential, in a form that is safe to show."""
        text = redact(f"{type(error).__name__}: {error}", secrets_of(self.url, self.options))
        return " ".join(text.split()).rstrip(".: ")[:400]

"""Where a remote or a saved dataset is: its URL, the kind of store that this names, and how its driver is opened."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dscache.display.secrets import redact
from dscache.fs import hub, urls

Driver = tuple[Any, str]  # An fsspec file system, and the path in it that the address names.

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}  # By protocol, the extra that installs its driver.
_BUCKET_STORES = {*_EXTRAS, "abfs", "abfss", "az", hub.PROTOCOL}
_S3_RETRIES = {"total_max_attempts": 2}  # With its usual five, the driver takes 8 s to say that a server is down.


@dataclass(frozen=True, eq=False, repr=False)
class Address:
    """A URL or an absolute path, with the options for its driver. Both may hold credentials, which `str` leaves out."""

    url: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, location: str, options: Mapping[str, Any] | None = None, *, start: str = "") -> Address:
        """The address of a URL or a path as a user typed it. A relative path is taken from the folder `start`."""
        url = urls.as_url(location) or os.path.abspath(os.path.join(start, os.path.expanduser(location)))
        return cls(url, dict(options or {}))

    def __repr__(self) -> str:
        return urls.shown_url(self.url) if urls.has_scheme(self.url) else self.url

    @property
    def protocol(self) -> str:
        return self.url.partition("://")[0].partition("::")[0] if urls.has_scheme(self.url) else "file"

    @property
    def identity(self) -> list[object]:
        """A JSON value, free of credentials, that differs between addresses, also between servers under one URL."""
        endpoints = sorted(value for name, value in os.environ.items() if "ENDPOINT_URL" in name)
        return [str(self), self._redact(repr([self.options, endpoints]))]

    @property
    def has_folders(self) -> bool:
        """Whether folders must be made and removed there. A bucket has only objects with slashes in their names."""
        return self.protocol not in _BUCKET_STORES

    def bucket_of(self, root: str) -> str:
        """The start of a driver's path that names its bucket. Empty where there are folders instead."""
        parts = 0 if self.has_folders else hub.BUCKET_PARTS if self.protocol == hub.PROTOCOL else 1
        return "/".join(root.split("/")[:parts])

    def missing_driver(self) -> str | None:
        """Why the driver cannot be imported, worded for an error message. None if it can be."""
        from fsspec import get_filesystem_class

        try:
            get_filesystem_class(self.protocol)
        except ImportError as error:
            extra = _EXTRAS.get(self.protocol)
            return f'its driver is missing, which the extra "dscache[{extra}]" installs' if extra else str(error)
        except ValueError:
            return f"fsspec knows no protocol {self.protocol!r}"
        if self.url.startswith("hf://buckets/") and not hub.knows_buckets():
            return "buckets need a newer huggingface_hub"
        return None

    def open(self, *, few_retries: bool) -> Driver:
        """Open a driver that no other code in this process shares."""
        from fsspec.config import conf
        from fsspec.core import url_to_fs

        url, options = self.url, {**self.options, "skip_instance_cache": True}
        if _EXTRAS.get(self.protocol) == "s3":
            if few_retries:
                chosen = {**conf.get("s3", {}).get("config_kwargs", {}), **self.options.get("config_kwargs", {})}
                options["config_kwargs"] = {"retries": dict(_S3_RETRIES), **chosen}
            if login := urls.login_of(url):  # The driver would take it for a part of the bucket's name.
                url, options = urls.shown_url(url), {"key": login[0], "secret": login[1], **options}
        files, root = url_to_fs(url, **options)
        return files, root.rstrip("/")

    def cause(self, error: BaseException) -> str:
        """A driver's error as one line of text, with any credential in it hidden."""
        return " ".join(self._redact(f"{type(error).__name__}: {error}").split()).rstrip(".: ")[:400]

    def _redact(self, text: str) -> str:
        return redact(text, urls.secrets_of(self.url, self.options))

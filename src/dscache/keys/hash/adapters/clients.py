"""Hashes an HTTP or API client by where and what it asks, not by credentials, time-outs, retries or pools.

Clients are too many to list, so they are known by the names of their classes and attributes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl

from dscache.keys.hash.adapters.base import INERT, adapts, inert, made_of, names_of
from dscache.keys.hash.breakdown import Breakdown, attributes
from dscache.keys.hash.slots import Absent

_CLASS = re.compile(r"(Client|Session|Api|API)$")
_CREDENTIAL = r"""(api|access|secret|admin|webhook|subscription|private)_?keys?(_id)? | secrets? | password
    | credentials? | auth | authorizations? | cookies? | ^token$ | (api|access|ad|bearer|hf|refresh|session)_?token"""
_PLUMBING = r"""timeouts? | retry | retries | pool | connector | limits | proxy | proxies | verify | ssl | cert
    | trust_env | token_cache | telemetry | otel | tracer | ^state$ | ^platform$ | was_default | unchosen"""
_IS_CREDENTIAL = re.compile(rf"(^|_)({_CREDENTIAL})(_|$)", re.VERBOSE)
_IS_LEFT_OUT = re.compile(rf"(^|_)({_CREDENTIAL} | {_PLUMBING})(_|$)", re.VERBOSE)
_USUAL_HEADERS = {"accept-encoding", "connection", "user-agent"}
_STOCK_TRANSPORTS = {"NoneType", "HTTPAdapter", "HTTPTransport", "AsyncHTTPTransport"}

inert(
    """httpcore.ConnectionPool httpcore.AsyncConnectionPool httpcore2.ConnectionPool
    httpcore2.AsyncConnectionPool"""
)


def is_client(cls: type, state: Mapping[str, Any]) -> bool:
    return any(_CLASS.search(base.__name__) for base in cls.__mro__) or any("api_key" in name for name in state)


def normalized(state: Mapping[str, Any]) -> dict[str, Any]:
    """What a client's attributes count as, for those that do not count as they are."""
    has_address = any(name.endswith("base_url") and value for name, value in state.items())
    counted = {
        name: _carrier(attributes(value), has_address) if _is_httpx(value) else _counted(name.strip("_").lower(), value)
        for name, value in state.items()
    }
    return {name: value for name, value in counted.items() if value is not state[name]}


def _counted(name: str, value: Any) -> Any:
    if _IS_LEFT_OUT.search(name) or (name == "transport" and _is_stock(value)):
        return Absent
    if name.endswith(("headers", "params", "query")) and isinstance(value, Mapping):
        return made_of(name, _asked(value))
    if name in ("adapters", "mounts") and isinstance(value, Mapping):
        return {prefix: transport for prefix, transport in value.items() if not _is_stock(transport)}
    if name.endswith(("url", "endpoint")) and (type(value) is str or type(value).__name__ == "URL"):
        return _address(str(value))
    return value


def _asked(entries: Any) -> list[tuple[Any, Any]]:
    """The headers or query parameters that are not credentials."""
    pairs = entries.multi_items() if hasattr(entries, "multi_items") else entries.items()
    return [(name, value) for name, value in pairs if not _is_credential(str(name))]


def _is_credential(name: str) -> bool:
    return bool(_IS_CREDENTIAL.search(name.lower().replace("-", "_")))


def _address(url: str) -> tuple[str, list[tuple[str, str]]]:
    """A URL and its query parameters, without the login and other credentials."""
    place, _, query = re.sub(r"(?<=://)[^/]*@", "", url).partition("?")
    return place, [(name, value) for name, value in parse_qsl(query, True) if not _is_credential(name)]


def _is_stock(transport: Any) -> bool:
    return type(transport).__name__ in _STOCK_TRANSPORTS


def _is_httpx(value: Any) -> bool:
    return any(name.startswith("httpx") and name.endswith(".BaseClient") for name in names_of(type(value)))


def _carrier(state: dict[str, Any], is_given_addresses: bool) -> Breakdown:
    """The breakdown of the httpx client inside an API client.

    Its pool does not count, so the user may pass their own.
    """
    counted = state | normalized(state)
    headers = [pair for pair in _asked(state["_headers"]) if pair[0] not in _USUAL_HEADERS]
    parts = (counted.get(name) for name in ("_params", "_transport", "_mounts", "_event_hooks"))
    return made_of("carrier", None if is_given_addresses else counted["_base_url"], headers, *parts)


@adapts("urllib3.PoolManager")
def _pool(pool: Any) -> Breakdown:
    headers = _asked(pool.headers)
    return made_of("pool", headers) if headers else INERT


@adapts("botocore.BaseClient")
def _aws(client: Any) -> Breakdown:
    place = client.meta.service_model.service_name, client.meta.region_name, client.meta.endpoint_url
    return made_of("aws", *place)

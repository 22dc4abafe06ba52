"""HTTP and API clients."""

from __future__ import annotations

from dscache.keys.adapters.registry import inert

inert(
    """urllib3.PoolManager httpcore.ConnectionPool httpcore.AsyncConnectionPool httpcore2.ConnectionPool
    httpcore2.AsyncConnectionPool"""
)

"""`diff`: the rows that a step's last edit changed."""

from __future__ import annotations

import argparse

from dscache.commands.answers import Answer
from dscache.store.cache import Cache


def diff(cache: Cache, arguments: argparse.Namespace) -> Answer:
    from dscache.api import diff as api  # It imports `datasets`, which the other commands need not wait for.

    found = api.diff(arguments.step, arguments.limit, cache_dir=cache.root)
    if arguments.json:
        return Answer("", found.to_json())
    return Answer(str(found), None, html=found._repr_html_())

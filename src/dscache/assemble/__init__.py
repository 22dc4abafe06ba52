"""Turns a finished plan into a `Dataset` that maps the files where its columns lie. Start at `columns.py`."""

from dscache.assemble.build import load
from dscache.assemble.columns import assemble
from dscache.assemble.features import may_lack_features

__all__ = ["assemble", "load", "may_lack_features"]

"""Turns a plan whose calls are all finished into a `Dataset`, which memory-maps the files where its columns lie.

`assemble`, in `columns.py`, works out the layout, and `load`, in `build.py`, opens it.
"""

from dscache.assemble.build import load
from dscache.assemble.columns import assemble
from dscache.assemble.features import may_lack_features

__all__ = ["assemble", "load", "may_lack_features"]

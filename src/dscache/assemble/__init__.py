"""From a finished plan to a `Dataset` that maps the files where its columns lie."""

from dscache.assemble.build import load
from dscache.assemble.columns import assemble
from dscache.assemble.features import may_lack_features

__all__ = ["assemble", "load", "may_lack_features"]

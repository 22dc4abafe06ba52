"""From a finished plan to a `Dataset` that maps the files where its columns lie."""

from dscache.assemble.build import load
from dscache.assemble.splits import assemble

__all__ = ["assemble", "load"]

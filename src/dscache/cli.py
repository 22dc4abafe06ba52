"""The `dscache` command for terminals. The commands themselves are in `commands/`."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version

from dscache.commands.parser import add_commands, answer
from dscache.display.report import printable
from dscache.errors import DscacheError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="dscache", description="See and tidy the cache of dscache.")
    parser.add_argument("--version", action="version", version=f"dscache {version('dscache')}")
    add_commands(parser.add_subparsers(required=True, metavar="COMMAND"))
    try:
        found = answer(parser.parse_args(argv))
    except DscacheError as error:
        print(printable(f"dscache: {error}"), file=sys.stderr)
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A step's name may not exist in the console's encoding.
    print(found.text)
    return 0 if found.ok else 1

"""Defines the commands' names and flags. A new command is a function `(cache, arguments) -> Answer` and a line here."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dscache.commands import transfer
from dscache.commands.answers import Answer
from dscache.commands.queries import diff, ls, verify, why
from dscache.commands.removal import gc, rm
from dscache.display.report import printable
from dscache.store.cache import Cache

Command = Callable[[Cache, argparse.Namespace], Answer]


def add_commands(subparsers: Any) -> None:
    def add(name: str, run: Command, summary: str, *, on_remote: bool = False) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = subparsers.add_parser(name, help=summary, description=summary)
        parser.add_argument("--json", action="store_true", help="print JSON")
        parser.add_argument("--cache-dir", metavar="DIR", help="the cache folder (default: DSCACHE_DIR)")
        if on_remote:
            parser.add_argument("--remote", action="store_true", help="work on the remote")
        parser.set_defaults(run=run)
        return parser

    add("ls", ls, "list the steps in the cache", on_remote=True)
    add("why", why, "show why a step last computed").add_argument("step", nargs="?", help="default: the latest")
    compare = add("diff", diff, "compare a step's last two finished runs")
    compare.add_argument("step", help="a step's name, as its verdict shows it")
    compare.add_argument("--limit", metavar="N", type=int, default=20, help="examples to show (default: 20)")
    compare.add_argument("--columns", metavar="A,B", nargs="+", help="compare these output columns only")
    add("verify", verify, "check every file against its checksum", on_remote=True)
    remove = add("rm", rm, "remove a step's results", on_remote=True)
    remove.add_argument("step", help="a step's name, or a version as ls shows it")
    collect = add("gc", gc, "remove leftover files, and old results if asked", on_remote=True)
    collect.add_argument("--max-size", metavar="SIZE", nargs="+", help="as in 20GB; least recently used go first")
    collect.add_argument("--older-than", metavar="AGE", nargs="+", help="as in 30d, since last use")
    collect.add_argument("--keep", metavar="N", type=int, help="versions to keep of each step")
    for parser in (remove, collect):
        parser.add_argument("--dry-run", action="store_true", help="only say what would go")
        parser.add_argument("--yes", action="store_true", help="with --remote: go beyond a preview")
    for name, run, way in (("push", transfer.push, "to"), ("pull", transfer.pull, "from")):
        add(name, run, f"copy results {way} the remote").add_argument("step", nargs="?", help="default: all")


def answer(arguments: argparse.Namespace) -> Answer:
    """Run a parsed command, and return its answer with text that is safe to print."""
    found: Answer = arguments.run(Cache.open(arguments.cache_dir), arguments)
    if arguments.json:
        return Answer(json.dumps(found.data, indent=2), found.data, found.ok)
    return replace(found, text=printable(found.text))

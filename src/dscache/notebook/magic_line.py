"""Parses the first line of a magic: the flags of `%%cached_map` and the commands of `%dscache`."""

from __future__ import annotations

import argparse
import ast
import re
from contextlib import suppress
from typing import Any, NoReturn

from IPython.core.error import UsageError

from dscache.commands.parser import add_commands
from dscache.errors import BadValue, suggest
from dscache.options import DRY_RUN

_PIECE = re.compile(r""""[^"]*"|'[^']*'|\s+|.""")
_TYPOGRAPHY = str.maketrans({"\u201c": '"', "\u201d": '"', "\u2018": "'", "\u2019": "'", "\u00a0": " "})


class BadFlag(BadValue, UsageError):  # type: ignore[misc]
    """Raised when the first line of a magic cannot be parsed."""


class Parser(argparse.ArgumentParser):
    """An argument parser that raises instead of exiting, and lists its flags for completion and hints."""

    def __init__(self, **options: Any) -> None:
        self.flags: list[str] = []
        self.positionals: list[str] = []
        self.commands: dict[str, Parser] = {}
        super().__init__(**options, allow_abbrev=False)

    def add_argument(self, *names: Any, **options: Any) -> argparse.Action:
        self.flags += [name for name in names if name.startswith("--")]
        self.positionals += [name for name in names if not name.startswith("-")]
        return super().add_argument(*names, **options)

    def error(self, message: str) -> NoReturn:
        raise BadFlag(f"{self.prog}: {message}. See `{self.prog.split()[0]}?`.")

    def read(self, line: str) -> argparse.Namespace | None:
        """Parse a magic's line. None if that only printed the help."""
        given = words(line)
        parser = self.commands.get(given[0], self) if given else self
        for flag in (word.split("=")[0] for word in given if word.startswith("--")):
            if flag not in parser.flags:
                hint = suggest(flag, parser.flags) or f" It takes {', '.join(parser.flags)}."
                raise BadFlag(f"{parser.prog} has no flag {flag}.{hint}")
        with suppress(SystemExit):
            return self.parse_args(list(map(unquoted, given)) if self.commands else given)
        return None


def words(line: str) -> list[str]:
    """Split a line at the spaces outside quotes and brackets, so that an expression needs no quoting."""
    found, depth = [""], 0
    for piece in _PIECE.findall(line.translate(_TYPOGRAPHY)):
        if piece == "#" and not found[-1]:
            break
        if piece in ("(", "[", "{"):
            depth += 1
        elif piece in (")", "]", "}"):
            depth -= 1
        if piece.isspace() and depth <= 0:
            found.append("")
        else:
            found[-1] += piece
    return [word for word in found if word]


def unquoted(word: str) -> str:
    return re.sub(r"""^(--[\w-]+=)?(["'])(.*)\2$""", r"\1\3", word)


def cell_parser() -> Parser:
    parser = Parser(prog="%%cached_map")
    parser.add_argument("--name", metavar="N", type=unquoted, help="the step's label (default: the assigned variable)")
    many: dict[str, Any] = {"action": "extend", "nargs": "+"}
    parser.add_argument("--ignore", metavar="NAME", **many, help="leave a name out of the key, as verdicts name it")
    parser.add_argument("--depends-on", metavar="EXPR", **many, help="add a value to the key; a Path is its content")
    for mode, summary in MODES.items():
        parser.add_argument(f"--{mode}", dest="modes", action="append_const", const=mode, help=summary)
    parser.add_argument(
        "--preview", metavar="N", nargs="?", type=_rows, const=20, help="compute and show N rows (20), and stop there"
    )
    parser.add_argument("--reuse-previous", action="store_true", help="keep the rows that a crashed run had done")
    parser.add_argument("--on-error", choices=("raise", "skip"), help="skip drops and reports rows that fail")
    parser.add_argument("--max-failures", metavar="N", type=_count_or_share, help="stop skipping after N, or 1%%")
    parser.add_argument("--per-row", action="store_true", help="the batched function treats each row on its own")
    parser.add_argument("--row-index", metavar="COLUMN", type=unquoted, help="gives each output's place in the batch")
    parser.add_argument(
        "--accept", metavar="TOKEN", type=unquoted, **many, help="this change is harmless: keep the rows"
    )
    parser.add_argument("--distinct", action="store_true", help="equal calls share one result")
    parser.add_argument("--executor", metavar="EXPR", help="a concurrent.futures.Executor or a Dask Client")
    for name, (metavar, summary) in KEYWORDS.items():
        kind: dict[str, Any] = {"type": _whole_number} if metavar == "N" else {"type": unquoted}
        parser.add_argument(f"--{name.replace('_', '-')}", metavar=metavar, help=summary, **kind)
    for name in COLUMN_LISTS:
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="COLUMN", **many, help="as in Dataset.map")
    parser.add_argument(
        "--mode", dest="modes", action="append", choices=("auto", *MODES), help="as the flag of that name"
    )
    return parser


KEYWORDS = {  # Further keywords of a step whose value is a number or a word.
    "retries": ("N", "further tries for a failing call"),
    "max_concurrency": ("N", "calls in flight for an async def (16)"),
    "cache_dir": ("DIR", "the cache folder (default: DSCACHE_DIR)"),
    "new_fingerprint": ("TEXT", "stands for the function of the cell's one step"),
    "desc": ("TEXT", "tells the step from others of its label"),
    "on_mixed_types": ("use_json|None", "as in Dataset.map"),
    **dict.fromkeys(("num_proc", "batch_size", "writer_batch_size"), ("N", "as in Dataset.map")),
}
COLUMN_LISTS = ("input_columns", "remove_columns")
MODES = {
    "refresh": "compute again and replace",
    "verify": "compute again, and raise if the cache differs",
    "cached-only": "raise CacheMiss instead of computing",
    "dry-run": "say what would be computed and why, and stop there",
}
NOTEBOOK_COMMANDS = {
    "panel": "show the live panel",
    "modules": "list your modules, their state, and the steps that use them",
    "reload": "reload the modules that were edited",
    "on": "cache every cell, as if each began with %%%%cached_map",
    "off": "undo on",
}


def line_parser() -> Parser:
    parser = Parser(prog="%dscache")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in NOTEBOOK_COMMANDS.items():
        subparsers.add_parser(name, help=summary)
    remote = subparsers.add_parser("remote", help="keep a copy of the cache at a URL or a path")
    remote.add_argument("url", nargs="?", help="an fsspec URL, a path, or off (default: show the remote)")
    remote.add_argument("--read-only", action="store_true", help="use it, and write nothing to it")
    add_commands(subparsers)
    parser.commands = dict(subparsers.choices)
    return parser


def cell_options(arguments: argparse.Namespace, namespace: dict[str, Any]) -> dict[str, Any]:
    """Turn a cell's flags into keyword arguments of `cached_map`."""
    modes = list(dict.fromkeys(arguments.modes or ())) + (["preview"] if arguments.preview else [])
    if len(modes) > 1:
        raise BadFlag(f"--{modes[0]} and --{modes[1]} exclude each other. Give one of them.")
    options = {
        "name": arguments.name,
        **{name: _names(getattr(arguments, name)) for name in ("ignore", *COLUMN_LISTS)},
        "depends_on": [_evaluate("--depends-on", text, namespace) for text in arguments.depends_on or ()],
        "mode": DRY_RUN if arguments.preview else next(iter(modes), None),
        "preview": arguments.preview,
        "reuse_previous": arguments.reuse_previous,
        **{name: getattr(arguments, name) for name in ("on_error", "per_row", "row_index", "accept", "distinct")},
    }
    executor = {"executor": _evaluate("--executor", arguments.executor, namespace)} if arguments.executor else {}
    given = {name: value for name in ("max_failures", *KEYWORDS) if (value := getattr(arguments, name)) is not None}
    if given.get("on_mixed_types") == "None":
        given["on_mixed_types"] = None
    return {name: value for name, value in options.items() if value} | executor | given


def _names(given: list[str] | None) -> list[str]:
    parts = (part.strip() for word in given or () for part in unquoted(word).split(","))
    return [part for part in parts if part]


def _whole_number(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a whole number such as 4, not {text}") from None


def _rows(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"give a count of rows such as 20, not {text}")
    return int(text)


def _count_or_share(text: str) -> int | float:
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float(text) if "." in text else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"give a count such as 100, or a share such as 0.01, not {text}") from None


def _evaluate(flag: str, text: str, namespace: dict[str, Any]) -> Any:
    """Evaluate a flag's value as Python. Quotes may hold an expression, as in a shell, or be a plain string."""
    try:
        if (inner := unquoted(text)) != text:
            with suppress(NameError, SyntaxError, AttributeError):
                if not isinstance(ast.parse(inner, mode="eval").body, ast.Constant):
                    return eval(inner, namespace)
        return eval(text, namespace)
    except Exception as error:
        raise BadFlag(
            f"{flag} {text} cannot be evaluated: {type(error).__name__}: {error}. It is a Python expression, and is "
            "evaluated before the cell runs."
        ) from None

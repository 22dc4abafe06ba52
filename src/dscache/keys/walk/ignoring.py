"""Matches the names in `ignore=` against what a walk reaches, and finds those that match nothing."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

_KEYWORDS = re.compile(r"(^fn_kwargs|^gen_kwargs|\.keywords)\.\w+$")
_FILE = re.compile(
    r"[/\\*?]|\.(csv|tsv|txt|jsonl?|ya?ml|toml|ini|cfg|log|db|sqlite3?|parquet|arrow|pkl|np[yz]|pt|bin)$"
)


def _dotted(path: str) -> str:
    return re.sub(r"""\[["']([^"']*)["']\]""", r".\1", path) if "[" in path else path


class Ignored:
    """The names in `ignore=`. One matches each path that ends with it: `STOP` matches `cleaning.STOP`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = {_dotted(name): name for name in names}
        self._ends = {name.rpartition(".")[2] for name in self._names}
        self._matched: set[str] = set()
        self._offered: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._names)

    def has_ending(self, ending: str) -> bool:
        return any(name.endswith(ending) for name in self._names)

    def matches(self, *paths: str) -> bool:
        """Whether any of these paths is ignored."""
        if not self._names:
            return False
        self._offered.update(paths[:1])
        dotted = [f".{_dotted(path)}" for path in paths]
        found = {name for name in self._names if any(path.endswith(f".{name}") for path in dotted)}
        self._matched |= found
        return bool(found)

    def covers(self, path: str) -> bool:
        """Whether a path, or the value that it lies in, is ignored. An object may go by any name, such as `self`."""
        words = _dotted(path).split(".")
        inside = (".".join(words[:end]) for end in range(1, len(words) + 1))
        return self.matches(*inside) or (len(words) > 1 and words[-1] in self._ends)

    def matches_child(self, owner: Any, label: str, path: Callable[[], str], root: str) -> bool:
        """Whether an attribute or entry of `owner` is ignored.

        An attribute may also be named through its class or `self`. A dict's entry needs the name of its dict.
        """
        end = _dotted(label).rpartition(".")[2]
        if end not in self._ends:
            self._offered.update([path()] if len(self._offered) < 2000 and label[0] == "." else [])
            return False
        full = _dotted(path())
        if label[0] != "." and not _KEYWORDS.search(full):
            return any(self.matches(name) for name in self._names if "." in name and f".{full}".endswith(f".{name}"))
        # The step's own object has no variable that dscache knows of, so any name stands for it.
        inside = full.removeprefix(root) if full.startswith(f"{root}.") else None
        aliases = [name for name in self._names if inside and f".{name.partition('.')[2]}" == inside]
        return self.matches(full, f"{type(owner).__name__}.{end}", f"self.{end}", *aliases)

    def unmatched(self, strings: set[str], stored: set[str], reads_environment: bool) -> dict[str, list[str]]:
        """Map each name that matched nothing to the most similar ones that would.

        Files and environment variables show only while the step runs, so a name that may be one is not reported.
        """
        found = {}
        for dotted, name in self._names.items():
            is_variable = name in (*os.environ, "sys.argv") or (reads_environment and name.isupper())
            is_file = _FILE.search(name) or os.path.lexists(name)
            is_unset = dotted.rpartition(".")[2] in stored  # An attribute that the function has yet to create.
            if not (dotted in self._matched or is_variable or is_file or is_unset or name in strings):
                found[name] = self._closest(name)
        return found

    def _closest(self, name: str) -> list[str]:
        by_end = {".".join(path.split(".")[-name.count(".") - 1 :]): path for path in sorted(self._offered)}
        return [by_end[end] for end in difflib.get_close_matches(name, by_end, n=3, cutoff=0.5)]

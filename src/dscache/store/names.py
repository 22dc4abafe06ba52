"""Finds the steps that a name typed by the user refers to, and gives each step a name that refers only to it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from dscache.errors import BadValue, suggest
from dscache.store.history import Record, StepName


def function_word(step: StepName) -> str:
    """A step's function as one word that needs no quotes: `filter <lambda> 2` becomes `filter-lambda-2`."""
    return "-".join(re.findall(r"\w+", step.function))


def full_name(step: StepName) -> str:
    """A step's name in the form `label:function`."""
    return f"{step.label}:{function_word(step)}"


def short_names(steps: Iterable[StepName]) -> dict[StepName, str]:
    """The shortest name for each step: its label, or `label:function` where a project has several of that label."""
    distinct = list(dict.fromkeys(steps))
    uses = Counter((step.project, step.label) for step in distinct)
    return {step: full_name(step) if uses[step.project, step.label] > 1 else step.label for step in distinct}


def named(records: Sequence[Record], name: str) -> list[Record]:
    """The records of the steps that a name refers to. It is tried as a label, as `label:function`, then as a function.

    If any of this project's steps match, those of other projects are left out.
    """
    for name_of in (lambda step: step.label, full_name, function_word):
        if found := [record for record in records if name_of(record.step) == name]:
            return [record for record in found if record.step.is_here] or found
    return []


def known_names(records: Iterable[Record]) -> list[str]:
    names = short_names(record.step for record in records)
    return sorted({*names.values(), *(step.label for step in names)})


def unknown(name: str, records: Iterable[Record], where: str = "cache") -> BadValue:
    """The error for a name that refers to no step, with the closest names as a hint."""
    command = "dscache ls" if where == "cache" else "dscache ls --remote"
    hint = suggest(name, known_names(records)) or f" `{command}` lists the steps."
    return BadValue(f"The {where} has no step {name!r}.{hint}")

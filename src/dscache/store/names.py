"""From a name that the user typed to the steps that it means, and from a step to a name that means only it."""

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
    return f"{step.label}:{function_word(step)}"


def short_names(steps: Iterable[StepName]) -> dict[StepName, str]:
    """Each step's label, with its function too where several steps of a project have that label."""
    distinct = list(dict.fromkeys(steps))
    uses = Counter((step.project, step.label) for step in distinct)
    return {step: full_name(step) if uses[step.project, step.label] > 1 else step.label for step in distinct}


def named(records: Sequence[Record], name: str) -> list[Record]:
    """The records of the steps with this label, or else this `label:function`, or else this function.

    This project's steps come before those of other projects.
    """
    for name_of in (lambda step: step.label, full_name, function_word):
        if found := [record for record in records if name_of(record.step) == name]:
            return [record for record in found if record.step.is_here] or found
    return []


def known_names(records: Iterable[Record]) -> list[str]:
    names = short_names(record.step for record in records)
    return sorted({*names.values(), *(step.label for step in names)})


def unknown(name: str, records: Iterable[Record], place: str = "cache") -> BadValue:
    command = "dscache ls" if place == "cache" else "dscache ls --remote"
    hint = suggest(name, known_names(records)) or f" `{command}` lists the steps."
    return BadValue(f"The {place} has no step {name!r}.{hint}")

"""What a verdict should say about the code and values that a step reaches."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator, Sequence

from dscache.code import modules
from dscache.code.lineage import Lineage
from dscache.keys import lazy
from dscache.keys.walk import Walk


def lineage_of(walk: Walk) -> Lineage:
    lineage = Lineage()
    for element in walk.code_elements:
        if element.kind == "function":
            lineage.add_function(element.subject)
    lineage.add_values(element.subject for element in walk.elements.values() if element.slot is None)
    return lineage


def notes_on(walk: Walk, reached: Sequence[str]) -> Iterator[str]:
    for module in filter(None, map(sys.modules.get, reached)):
        if (found := modules.state_of(module)) and found.state == "edited":
            fix = f"Fix the {found.detail}, then run" if found.detail else "Run"
            yield (
                f"{os.path.basename(found.path)} is newer than the loaded code, so the step uses the old code."
                f" {fix} %dscache reload, or restart."
            )
    for element in walk.code_elements:
        if element.kind == "function" and modules.is_superseded(element.subject.__code__):
            yield (
                f"{element.name} is from before its module was reloaded, so the step uses its old code."
                " Import it again, or run the cell that made the object that holds it."
            )
    for fill in walk.fills.values():
        if not fill.stands:
            yield (
                f"{lazy.name_of(fill.slot, walk)} was loaded before the latest changes, and the step uses it as it is."
                " Set it to None to load it again."
            )
    if walk.noted["random"]:
        yield (
            "The function uses a global random generator, so a hit keeps the earlier draws."
            ' For new ones, use --refresh (mode="refresh").'
        )

"""Puts today's date into the key of a step whose result may depend on it.

`readings` recognises the code that reads the clock, and `analysis` follows those values to see whether they can decide
a result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime, timezone

from dscache.code.source import source_of
from dscache.fs.files import digest_json
from dscache.keys.implicit.clock import readings
from dscache.keys.implicit.clock.analysis import Analysis
from dscache.keys.implicit.clock.readings import LOCAL, UNKNOWN, Zone
from dscache.keys.recipe import Ingredient, Recipe
from dscache.keys.walk.walker import Walk
from dscache.observe.clock import CLOCK, TODAY

_MOST_REMEMBERED = 1000


@dataclass(frozen=True)
class ClockUse:
    """How a step uses the clock: the time zones whose date decides its result, and the names of its timestamps."""

    zones: frozenset[Zone] = frozenset()
    stamped: frozenset[str] = frozenset()


_uses: dict[str, ClockUse] = {}  # By key, since every hit asks.


def use_in(walk: Walk, key: str) -> ClockUse:
    """Find how the code of a walk uses the clock. Under `ignore=["clock"]` no date counts."""
    if key not in _uses:
        if len(_uses) > _MOST_REMEMBERED:
            _uses.clear()
        _uses[key] = _analyse(walk)
    return replace(_uses[key], zones=frozenset()) if walk.ignored.matches(CLOCK) else _uses[key]


def _analyse(walk: Walk) -> ClockUse:
    zones: set[Zone] = {LOCAL} if _has_dated_template(walk) else set()
    values = {
        element.name + element.at: element.subject for element in walk.found.elements.values()
    } | walk.found.keywords
    clocks = {name: found for name, it in values.items() if (found := readings.of_function(readings.dotted_name(it)))}
    classes = (element.subject for element in walk.found.code_elements if element.kind == "class")
    factories = (factory for cls in classes for factory in readings.fields_of(cls).values())
    has_factory = any(readings.of_function(readings.dotted_name(factory)) for factory in factories)
    if not (clocks or has_factory or readings.may_be_mentioned(walk.found.names, walk.found.strings)):
        return ClockUse(frozenset(zones))
    functions = [element.subject for element in walk.found.code_elements if element.kind == "function"]
    analysis = Analysis(functions, (name.rpartition(".")[2] for name in clocks), walk.found.keywords)
    try:
        analysis.run()
    except RecursionError:
        return ClockUse(frozenset([LOCAL]))
    if analysis.counts:
        zones |= analysis.zones or {zone for reading in clocks.values() for zone in reading.zones}
    return ClockUse(frozenset(zones), frozenset(analysis.stamped))


def _has_dated_template(walk: Walk) -> bool:
    """Whether the step applies a chat template that writes the date, and does not give it one."""
    if "apply_chat_template" not in walk.found.names:
        return False
    owners = (getattr(it, "__dict__", {}) for it in walk.hasher.hashed() if not isinstance(it, type))
    texts = [str(owner.get("chat_template")) for owner in owners]
    texts += [it.subject for it in walk.found.elements.values() if type(it.subject) is str] + list(walk.found.strings)
    functions = (element.subject for element in walk.found.code_elements if element.kind == "function")
    is_given = any("date_string" in source_of(function.__code__).text for function in functions)
    return any("strftime_now" in text and not (is_given and "date_string" in text) for text in texts)


def today_in(zones: frozenset[Zone]) -> str:
    """Today's date in these zones, or both dates while they disagree. For an unknown zone the hour is added."""
    utc = datetime.now(timezone.utc)
    days = {str(utc.astimezone(None if isinstance(zone, str) else zone).date()) for zone in zones}
    return " and ".join(sorted(days)) + (f", hour {utc.hour} UTC" if UNKNOWN in zones else "")


def date_of(recipe: Recipe) -> str:
    """The date that a recipe counts, or ""."""
    return next((part.text for part in recipe.ingredients if part.label == TODAY), "")


def dated(recipe: Recipe, date: str) -> Recipe:
    """The recipe with a date as one more ingredient. Without a date it stays as it is."""
    if not date:
        return recipe
    ingredient = Ingredient("value", TODAY, date, (TODAY,), date, label=TODAY, digests={"": date}, entries={"": date})
    return replace(recipe, key=digest_json([recipe.key, date]), ingredients=(*recipe.ingredients, ingredient))

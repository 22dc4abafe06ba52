"""What the stages of one run share."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

from dscache import scope
from dscache.execute.caller import new_credit
from dscache.keys import Capture
from dscache.observe.credit import ReadCredit
from dscache.options import DRY_RUN
from dscache.progress import Progress
from dscache.run.exchange import Exchange
from dscache.run.naming import LAMBDA
from dscache.run.reasons import Past
from dscache.step import MapStep, Step, fingerprints
from dscache.step.recipe import function_name
from dscache.store import leases, names
from dscache.store.cache import Cache, Version
from dscache.store.remote import connection

_ARGUMENTS = ("with_split", "with_indices", "with_rank")


@dataclass(frozen=True)
class Context:
    step: Step
    capture: Capture
    version: Version
    past: Past
    progress: Progress
    exchange: Exchange
    read_only: bool = False  # Nothing is written, and nothing is shown.

    @cached_property
    def credit(self) -> ReadCredit:
        """One for all calls of the run. A model that a trial call has loaded is not read again by the real ones."""
        return new_credit(self.step, self.capture)

    def note(self, text: str, *, urgent: bool = False) -> None:
        self.progress.note(text, urgent=urgent and not self.read_only)

    def lease(self, version: Version) -> None:
        if not self.read_only:
            leases.lease(version)

    def create_version(self) -> None:
        self.lease(self.version)
        self.version.create(self.capture.recipe.to_json())


def new_progress(step: Step) -> Progress:
    return Progress(step.options.name or function_name(step.function), step.rows)


def describe(step: Step, cache: Cache, progress: Progress, *, read_only: bool = False) -> Context:
    """Work out the step's recipe, and so the version that holds its calls."""
    if isinstance(step, MapStep) and step.function is None:
        step = _as_stored(step, cache)
    capture = step.describe()
    scope.check_ignored(capture.unmatched)
    version = cache.version(capture.recipe.key)
    step = allowing_for_state(step, version)
    exchange = Exchange(connection.current(), version, progress, read_only or step.options.mode == DRY_RUN)
    past = Past.of(step, progress.name, capture.recipe, version, exchange)
    progress.name = _shown_name(step, past)
    progress.notes += [*step.options.notes, *capture.notes]
    if past.own and past.own.fingerprints and past.own.fingerprints == fingerprints(step.source):
        progress.note("The input is this step's own last result, so the function is applied on top of itself.")
    return Context(step, capture, version, past, progress, exchange, read_only)


def allowing_for_state(step: Step, version: Version) -> Step:
    """A function with state runs as a plain loop over batches would, whatever `per_row` says."""
    if isinstance(step, MapStep) and step.per_row and version.state():
        return replace(step, options=replace(step.options, row_index=None), whole_batches=True)
    return step


def _shown_name(step: Step, past: Past) -> str:
    """The label, with the function where a chain of steps shares it, as in `ds = ds.map(...)`."""
    name = past.name
    if name.label == function_name(step.function):
        return name.function if name.label == LAMBDA and step.options.desc else name.label
    return names.full_name(name) if past.namer.is_in_chain else name.label


def _as_stored(step: MapStep, cache: Cache) -> MapStep:
    """Who loads a result by its `new_fingerprint` alone need not say which further arguments its function took."""
    for switches in product((False, True), repeat=len(_ARGUMENTS)):
        switched_on: dict[str, Any] = {name: True for name, is_on in zip(_ARGUMENTS, switches) if is_on}
        variant = replace(step, options=replace(step.options, **switched_on))
        if cache.version(variant.describe().recipe.key).exists():
            return variant
    return step

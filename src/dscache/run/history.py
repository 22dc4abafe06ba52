"""The earlier runs of a step, on this machine or else on others."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from dscache import keys
from dscache.run.naming import LAMBDA, Namer, recipe_of
from dscache.run.sync import Sync
from dscache.step import Step
from dscache.store import finished, history
from dscache.store.cache import Version
from dscache.store.finished import LastRuns
from dscache.store.format import Record, StepName, Traits

MOST_RECORDS = 50


@dataclass(frozen=True)
class History:
    """A step's history, as it was when this run began."""

    step: Step
    recipe: keys.Recipe
    version: Version
    namer: Namer
    own: Record | None  # Its latest run under today's key.
    sync: Sync  # For the runs of other machines.

    @classmethod
    def of(cls, step: Step, label: str, recipe: keys.Recipe, version: Version, sync: Sync) -> History:
        namer = Namer(step, label, recipe, version.cache)
        return cls(step, recipe, version, namer, history.find(version.cache, namer.name, version.key), sync)

    @property
    def name(self) -> StepName:
        return self.namer.name

    @property
    def traits(self) -> Traits:
        return self.namer.traits

    @cached_property
    def local(self) -> list[Record]:
        """The step's runs on this machine, with those of the step that it stands in for, newest first."""
        found = history.records(self.version.cache, self.name, MOST_RECORDS)
        if not found and self.step.options.desc:
            found = history.records(self.version.cache, self.namer.name_without_desc, MOST_RECORDS)
        found = self._from_our_last(found)
        if self._swapped:
            found = [*found, *history.records(self.version.cache, self._swapped.step, MOST_RECORDS)]
        return sorted(found, key=lambda record: -record.time)

    @cached_property
    def own_runs(self) -> LastRuns | None:
        return finished.load(self.version.cache, self.name)

    @cached_property
    def _swapped(self) -> LastRuns | None:
        """The runs of the step whose function was swapped for this one's, if it has finished since this one did."""
        own = self.own_runs
        later = [it for it in finished.of_same_label(self.version.cache, self.name) if not own or it.time > own.time]
        later.sort(key=lambda it: (it.last.input == self.traits.input, it.time), reverse=True)
        return next((it for it in later if self.namer.stands_in_for(it, own)), None)

    @cached_property
    def previous(self) -> LastRuns | None:
        """The runs of which the last came before this one: this step's own, or those of a step that it continues."""
        found = self._swapped or self.own_runs
        return found or (finished.load(self.version.cache, self.local[0].step) if self.local else None)

    @cached_property
    def records(self) -> list[Record]:
        """The step's runs here, or else those on other machines."""
        return self.local or self._from_our_last(self.sync.records(self.name))

    def _from_our_last(self, records: list[Record]) -> list[Record]:
        """Skip the newest records while they are of another step of the same name, such as another lambda."""
        if self.name.label == LAMBDA:
            records = list(dropwhile(lambda record: record.traits.code != self.traits.code, records)) or records
        return list(dropwhile(lambda record: not self.namer.could_be(record, self.sync.known), records))

    @property
    def other_keys(self) -> list[str]:
        """The keys of the step's other versions, newest first."""
        return [record.key for record in self.records if record.key != self.version.key]

    @property
    def is_from_remote(self) -> bool:
        """Whether the step has run only on other machines."""
        return not self.local and bool(self.records)

    def recipe_of(self, record: Record) -> keys.Recipe | None:
        return recipe_of(self.sync.known(record.key))

    def unfinished(self) -> list[Version]:
        """The versions of this step's crashed runs with today's options, back to the last run that finished."""
        options = {(part.name, part.digest) for part in self.recipe.ingredients if part.kind == "option"}
        versions = []
        for record in [record for record in self.records if record.key != self.recipe.key]:
            if record.finished:
                break
            recipe, version = self.recipe_of(record), self.sync.known(record.key)
            same = recipe and options == {
                (part.name, part.digest) for part in recipe.ingredients if part.kind == "option"
            }
            if same and not version.state():
                versions.append(version)
        return versions

    def had_state(self) -> bool:
        """Whether the last run changed something that the function still captures."""
        names = {name for record in self.records[:1] for name in self.sync.known(record.key).state()}
        return any(part.name in names for part in self.recipe.ingredients)

"""Why a step had to compute, from what it did the last time."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from dscache import keys
from dscache.display.report import Change, plural
from dscache.observe.reads import read_change
from dscache.plan import Plan
from dscache.run.exchange import Exchange
from dscache.run.naming import LAMBDA, Namer, recipe_of
from dscache.step import MapStep, Step
from dscache.store import history
from dscache.store.cache import Version
from dscache.store.format import Record, StepName, Traits

MOST_READS = 20
MOST_RECORDS = 50


@dataclass(frozen=True)
class Why:
    changes: tuple[Change, ...] = ()
    reason: str = ""  # For work that no change explains.
    accept_token: str | None = None


@dataclass(frozen=True)
class Past:
    """A step's history, as it was when this run began."""

    step: Step
    recipe: keys.Recipe
    version: Version
    namer: Namer
    own: Record | None  # Its latest run under today's key.
    exchange: Exchange  # For the runs of other machines.

    @classmethod
    def of(cls, step: Step, label: str, recipe: keys.Recipe, version: Version, exchange: Exchange) -> Past:
        namer = Namer(step, label, recipe, version.cache)
        return cls(step, recipe, version, namer, history.find(version.cache, namer.name, version.key), exchange)

    @property
    def name(self) -> StepName:
        return self.namer.name

    @property
    def traits(self) -> Traits:
        return self.namer.traits

    @cached_property
    def local(self) -> list[Record]:
        """Newest first."""
        found = history.records(self.version.cache, self.name, MOST_RECORDS)
        if not found and self.step.options.desc:
            found = history.records(self.version.cache, self.namer.name_without_desc, MOST_RECORDS)
        return self._from_our_last(found)

    @cached_property
    def records(self) -> list[Record]:
        """Its runs here, or else those on other machines."""
        return self.local or self._from_our_last(self.exchange.records(self.name))

    def _from_our_last(self, records: list[Record]) -> list[Record]:
        """Records of one name may be of several steps: of a script's lambdas, or from other machines."""
        if self.name.label == LAMBDA:
            records = list(dropwhile(lambda record: record.traits.code != self.traits.code, records)) or records
        return list(dropwhile(lambda record: not self.namer.could_be(record, self.exchange.known), records))

    @property
    def is_from_remote(self) -> bool:
        """Whether the step has run only on other machines."""
        return not self.local and bool(self.records)

    def recipe_of(self, record: Record) -> keys.Recipe | None:
        return recipe_of(self.exchange.known(record.key))

    def unfinished(self) -> list[Version]:
        """This step's crashed runs with the same options, back to the last one that finished under another recipe."""
        options = {(part.name, part.digest) for part in self.recipe.ingredients if part.kind == "option"}
        versions = []
        for record in [record for record in self.records if record.key != self.recipe.key]:
            if record.finished:
                break
            recipe, version = self.recipe_of(record), self.exchange.known(record.key)
            same = recipe and options == {
                (part.name, part.digest) for part in recipe.ingredients if part.kind == "option"
            }
            if same and not version.state():
                versions.append(version)
        return versions

    def had_state(self) -> bool:
        """Whether the last run changed something that the function still captures."""
        names = {name for record in self.records[:1] for name in self.exchange.known(record.key).state()}
        return any(part.name in names for part in self.recipe.ingredients)

    def explain(self, plan: Plan) -> Why:
        last = self.records[0] if self.records else None
        own = self.own or next((record for record in self.records if record.key == self.recipe.key), None)
        changes = list(dict.fromkeys(map(read_change, plan.broken[:MOST_READS])))
        if len(plan.broken) > MOST_READS:
            changes.append(Change("file", plural(len(plan.broken) - MOST_READS, "more file"), ""))
        is_new_key = plan.is_empty or own is None  # A preview leaves calls, and no record.
        if last and last.key != self.recipe.key and is_new_key and (before := self.recipe_of(last)):
            changes = keys.compare(before, self.recipe) + changes
        if reason := self._reason(plan, own):
            return Why(tuple(changes), reason)
        if not changes and own and own.traits.input == self.step.source.identity and (plan.chunks or not plan.is_empty):
            return Why(reason="the cache does not have all the calls of the last run")
        if not changes and last and (plan.chunks or not plan.is_empty):
            changes.append(Change("input", "input", self._new_input(plan, own)))
        return Why(tuple(changes)) if changes else Why(reason="its results were removed" if last else "first run")

    def _reason(self, plan: Plan, own: Record | None) -> str:
        mode = self.step.options.mode
        if mode in ("refresh", "verify"):
            return f"{mode} was asked for"
        if self.version.state():
            return "the function changes what it captured"
        if (own and not own.finished) or (self.step.options.reuse_previous and self.unfinished()):
            return "the last run stopped early"
        if own and own.report.failures and own.rows == self.step.rows and not plan.broken:
            return "trying the failed rows again"
        return ""

    def _new_input(self, plan: Plan, own: Record | None) -> str:
        count, total = plan.missing.rows, self.step.rows
        if total is None:
            return f"input has {plural(count, 'new part')}"
        in_batches = isinstance(self.step, MapStep) and self.step.stores_batches
        grown = total - (own.rows if own else total - count)
        if grown >= count or (in_batches and grown > 0 and not plan.is_empty):
            return f"input has {plural(min(grown, count), 'new row')}"
        if in_batches:
            return f"input has {plural(count, 'row')} in new or changed batches"
        return f"input has {plural(count, 'new or changed row')}"

"""Why a step had to compute, from what it did the last time."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from dscache import keys
from dscache.files import digest_json
from dscache.observe.reads import read_change
from dscache.plan import Plan
from dscache.report import Change, plural
from dscache.run.exchange import Exchange
from dscache.step import MapStep, Step
from dscache.step.recipe import function_name
from dscache.store import history
from dscache.store.cache import Version
from dscache.store.format import Record, StepName, Traits

MOST_READS = 20
MOST_RECORDS = 50
LAMBDA = "<lambda>"
_lambdas: dict[str, tuple[tuple[str, str], ...]] = {}  # By a result's fingerprint: the names and keys that led to it.


@dataclass(frozen=True)
class Why:
    changes: tuple[Change, ...] = ()
    reason: str = ""  # For work that no change explains.
    accept_token: str | None = None


def _name(step: Step, label: str, key: str) -> StepName:
    """In `ds = ds.map(lambda...)` three times over, only the place in the chain tells the steps apart."""
    function = function_name(step.function)
    if function != LAMBDA:
        return StepName.here(label, function)
    if isinstance(step, MapStep) and step.is_filter:
        function = f"filter {function}"
    before = dict.fromkeys(its_key for name, its_key in _upstream(step) if name == f"{label} {function}")
    place = [*before, key].index(key)
    return StepName.here(label, f"{function} {place + 1}" if place else function)


def _upstream(step: Step) -> list[tuple[str, str]]:
    return [link for fingerprint in step.source.fingerprints for link in _lambdas.get(fingerprint, ())]


@dataclass(frozen=True)
class Past:
    """A step's history, as it was when this run began."""

    step: Step
    recipe: keys.Recipe
    version: Version
    name: StepName
    own: Record | None  # Its latest run under today's key.
    exchange: Exchange  # For the runs of other machines.

    @classmethod
    def of(cls, step: Step, label: str, recipe: keys.Recipe, version: Version, exchange: Exchange) -> Past:
        name = _name(step, label, version.key)
        return cls(step, recipe, version, name, history.find(version.cache, name, version.key), exchange)

    def pass_on(self, fingerprints: list[str]) -> None:
        """Let the steps that take this result know what led to it."""
        chain = _upstream(self.step)
        if LAMBDA in self.name.function:
            chain.append((f"{self.name.label} {self.name.function.rstrip(' 0123456789')}", self.version.key))
        if chain:
            _lambdas.update(dict.fromkeys(filter(None, fingerprints), tuple(dict.fromkeys(chain))))

    @cached_property
    def traits(self) -> Traits:
        code = next((part.text for part in self.recipe.ingredients if part.kind == "function"), "")
        return Traits(digest_json(code), self.step.source.identity, digest_json(self.step.source.columns))

    @cached_property
    def _local(self) -> list[Record]:
        return history.records(self.version.cache, self.name, MOST_RECORDS)

    @cached_property
    def _named_alike(self) -> list[Record]:
        return self._local or self.exchange.records(self.name)

    @property
    def is_from_remote(self) -> bool:
        """Whether the step has run only on other machines."""
        return not self._local and bool(self.records)

    @property
    def records(self) -> list[Record]:
        if LAMBDA not in self.name.function:
            return self._named_alike
        return self._likeliest([r for r in self._named_alike if any(map(operator.eq, r.traits, self.traits))])

    def _likeliest(self, records: list[Record]) -> list[Record]:
        """Steps may share a name, as a script's lambdas do. Ours is the one with the same code, input or columns."""
        for place in (1, 2):
            records = [record for record in records if record.traits[place] == self.traits[place]] or records
        return list(dropwhile(lambda record: record.traits.code != self.traits.code, records)) or records

    def recipe_of(self, record: Record) -> keys.Recipe | None:
        stored = self.exchange.known(record.key).recipe()
        return keys.Recipe.from_json(stored) if stored else None

    def unfinished(self) -> list[Version]:
        """This step's crashed runs with the same options, back to the last one that finished under another recipe."""
        options = {(part.name, part.digest) for part in self.recipe.ingredients if part.kind == "option"}
        versions = []
        for record in self._likeliest([record for record in self._named_alike if record.key != self.recipe.key]):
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
        if last and last.key != self.recipe.key and plan.is_empty and (before := self.recipe_of(last)):
            changes = keys.compare(before, self.recipe) + changes
        if reason := self._reason(plan, own):
            return Why(tuple(changes), reason)
        if not changes and own and own.traits.input == self.step.source.identity and (plan.chunks or not plan.is_empty):
            return Why(reason="the cache does not have all the calls of the last run")
        if not changes and (plan.chunks or not plan.is_empty):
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

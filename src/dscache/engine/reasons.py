"""Why a step had to compute, from what it did the last time."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile

from dscache import keys
from dscache.engine.job import Work
from dscache.engine.plan import Plan
from dscache.files import digest_json
from dscache.observe.reads import read_change
from dscache.report import Change, plural
from dscache.store import history
from dscache.store.cache import Version
from dscache.store.history import Record, StepName

MOST_READS = 20
MOST_RECORDS = 50
LAMBDA = "<lambda>"
_lambdas: dict[str, tuple[tuple[str, str], ...]] = {}  # By a result's fingerprint: the names and keys that led to it.


def step_name(work: Work, label: str, function: str, key: str) -> StepName:
    """In `ds = ds.map(lambda...)` three times over, only the place in the chain tells the steps apart."""
    if function != LAMBDA:
        return StepName.here(label, function)
    function = "filter " * getattr(work, "is_filter", False) + function
    before = dict.fromkeys(its_key for name, its_key in _upstream(work) if name == f"{label} {function}")
    place = [*before, key].index(key)
    return StepName.here(label, f"{function} {place + 1}" if place else function)


def pass_on(work: Work, step: StepName, key: str, fingerprints: list[str]) -> None:
    name = f"{step.label} {step.function.rstrip(' 0123456789')}"
    if chain := _upstream(work) + [(name, key)] * (LAMBDA in step.function):
        _lambdas.update(dict.fromkeys(filter(None, fingerprints), tuple(dict.fromkeys(chain))))


def _upstream(work: Work) -> list[tuple[str, str]]:
    return [link for fingerprint in work.fingerprints for link in _lambdas.get(fingerprint, ())]


@dataclass(frozen=True)
class Past:
    work: Work
    recipe: keys.Recipe
    version: Version
    step: StepName

    @cached_property
    def traits(self) -> list[str]:
        code = next((part.text for part in self.recipe.ingredients if part.kind == "function"), "")
        return [digest_json(code), self.work.identity, digest_json(self.work.columns)]

    @cached_property
    def _named_alike(self) -> list[Record]:
        return history.records(self.version.store, self.step, MOST_RECORDS)

    @property
    def records(self) -> list[Record]:
        if LAMBDA not in self.step.function:
            return self._named_alike
        return self._likeliest([r for r in self._named_alike if any(map(operator.eq, r.traits, self.traits))])

    def _likeliest(self, records: list[Record]) -> list[Record]:
        """Steps may share a name, as a script's lambdas do. Ours is the one with the same code, input or columns."""
        for place in (1, 2):
            records = [record for record in records if record.traits[place] == self.traits[place]] or records
        return list(dropwhile(lambda record: record.traits[0] != self.traits[0], records)) or records

    def _recipe(self, record: Record) -> keys.Recipe | None:
        stored = self.version.store.version(record.key).recipe()
        return keys.Recipe.from_json(stored) if stored else None

    def unfinished(self) -> list[Version]:
        """This step's crashed runs with the same options, back to the last one that finished under another recipe."""
        options = {(part.name, part.digest) for part in self.recipe.ingredients if part.kind == "option"}
        versions = []
        for record in self._likeliest([record for record in self._named_alike if record.key != self.recipe.key]):
            if record.finished:
                break
            recipe, version = self._recipe(record), self.version.store.version(record.key)
            same = recipe and options == {
                (part.name, part.digest) for part in recipe.ingredients if part.kind == "option"
            }
            versions += [version] * bool(same and not version.state())
        return versions

    def had_state(self) -> bool:
        """Whether the last run changed something that the function still captures."""
        names = {name for record in self.records[:1] for name in self.version.store.version(record.key).state()}
        return any(part.name in names for part in self.recipe.ingredients)

    def explain(self, plan: Plan) -> tuple[tuple[Change, ...], str]:
        """What changed, and any other reason."""
        last = self.records[0] if self.records else None
        own = history.find(self.version.store, self.step, self.recipe.key)
        changes = list(dict.fromkeys(map(read_change, plan.broken[:MOST_READS])))
        if len(plan.broken) > MOST_READS:
            changes.append(Change("file", plural(len(plan.broken) - MOST_READS, "more file"), ""))
        if last and last.key != self.recipe.key and not len(plan.done) and (before := self._recipe(last)):
            changes = keys.compare(before, self.recipe) + changes
        if reason := self._reason(plan, own):
            return tuple(changes), reason
        if not changes and own and own.traits[1] == self.work.identity and (plan.chunks or len(plan.done)):
            return (), "the cache does not have all the calls of the last run"
        if not changes and (plan.chunks or len(plan.done)):
            changes.append(Change("input", "input", self._new_input(plan, own)))
        return tuple(changes), "" if changes else "its results were removed" if last else "first run"

    def _reason(self, plan: Plan, own: Record | None) -> str:
        mode = self.work.options.mode
        if mode in ("refresh", "verify"):
            return f"{mode} was asked for"
        if self.version.state():
            return "the function changes what it captured"
        if (own and not own.finished) or (self.work.options.reuse_previous and self.unfinished()):
            return "the last run stopped early"
        if own and own.report.failures and own.rows == self.work.rows and not plan.broken:
            return "trying the failed rows again"
        return ""

    def _new_input(self, plan: Plan, own: Record | None) -> str:
        count, total = int((plan.missing[:, 1] - plan.missing[:, 0]).sum()), self.work.rows
        if total is None:
            return f"input has {plural(count, 'new part')}"
        grown = total - (own.rows if own else total - count)
        if grown >= count or (self.work.options.batched and grown > 0 and len(plan.done)):
            return f"input has {plural(min(grown, count), 'new row')}"
        if self.work.options.batched:
            return f"input has {plural(count, 'row')} in new or changed batches"
        return f"input has {plural(count, 'new or changed row')}"

"""Decides which step of the history a run continues.

A step is named by its label and its `desc` or function. Where that is not enough, as for the lambdas in a chain of
`ds = ds.map(...)`, steps are numbered in the order in which they first ran. One rule gives a run its number: it
continues the step that it resembles most, leaving out those that are plainly other steps. Without one, it is new.
"""

from __future__ import annotations

import linecache
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from dscache import progress, scope
from dscache.fs.files import digest_json
from dscache.keys import Recipe
from dscache.step import Step, column_names, fingerprints
from dscache.step.recipe import function_name, plain_function
from dscache.store import history
from dscache.store.cache import Cache, Version
from dscache.store.finished import LastRuns
from dscache.store.format import Record, StepName, Traits

LAMBDA = "<lambda>"
LONGEST_GAP = 8  # Among the numbers, where steps have been removed.
RECORDS_COMPARED = 10  # Of each step.
RECORDS_SEARCHED = 500  # Of all steps.
_RETURNED_KEY = re.compile(r"""[{,]\s*["']([^"']+)["']\s*:""")


def code_of(recipe: Recipe | None) -> str:
    """The source of the step's own function."""
    return next((part.text for part in recipe.ingredients if part.kind == "function"), "") if recipe else ""


def recipe_of(version: Version) -> Recipe | None:
    stored = version.recipe()
    return Recipe.from_json(stored) if stored else None


@dataclass(frozen=True)
class Namer:
    step: Step
    label: str
    recipe: Recipe
    cache: Cache

    @cached_property
    def traits(self) -> Traits:
        source = self.step.source
        return Traits(digest_json(code_of(self.recipe)), source.identity, digest_json(column_names(source)))

    @cached_property
    def name(self) -> StepName:
        taken: list[StepName] = []
        free: list[StepName] = []
        for name in self._numbered(self._stem(self.step.options.desc)):
            if not history.has(self.cache, name):
                free.append(name)
            elif history.has(self.cache, name, self.recipe.key):
                return name
            else:
                taken.append(name)
            if len(free) > LONGEST_GAP:
                break
        records = [record for name in taken for record in history.records(self.cache, name, RECORDS_COMPARED)]
        ranked = sorted(records, key=self._resemblance, reverse=True)
        return next((record.step for record in ranked if self.could_be(record, self.cache.version)), free[0])

    def _stem(self, desc: object) -> str:
        function = function_name(self.step.function)
        if desc:  # A library may put a setting into it, as in "Dropping rows over 512 tokens".
            return re.sub(r"\b\d+\b", "N", str(desc)) if self.step.options.library else str(desc)
        return f"filter {function}" if function == LAMBDA and self.step.is_filter else function

    @property
    def name_without_desc(self) -> StepName:
        """The name that the step had before it was given a `desc`."""
        return StepName.here(self.label, self._stem(None))

    def _numbered(self, stem: str) -> Iterator[StepName]:
        return (StepName.here(self.label, f"{stem} {number}" if number > 1 else stem) for number in count(1))

    def _resemblance(self, record: Record) -> tuple[object, ...]:
        """Rank a record by how like this step it is: by its code, then its input, its columns and its time."""
        return (*map(operator.eq, record.traits, self.traits), record.time)

    def could_be(self, record: Record, version_of: Callable[[str], Version]) -> bool:
        """Whether this step may be an edit of the one that left a record."""
        is_lambda = function_name(self.step.function) == LAMBDA
        has_same_code = record.traits.code == self.traits.code
        if record.key == self.recipe.key:
            return True
        if record.step in self.upstream:  # Unless the function was edited, and its cell was run on its own result.
            return not is_lambda and not has_same_code
        if has_same_code or not is_lambda:
            return True
        theirs = code_of(recipe_of(version_of(record.key)))
        if self._still_stands(theirs) and not self._has_just_run(record):
            return False
        ours = code_of(self.recipe)
        if _columns_of(theirs) & _columns_of(ours):
            return True
        has_own_name = self.step.options.desc or not (self.is_in_chain or self.label == LAMBDA)
        if not has_own_name and _do_other_jobs(theirs, ours):
            return False
        return any(map(operator.eq, record.traits, self.traits))

    def stands_in_for(self, other: LastRuns, own: LastRuns | None) -> bool:
        """Whether this step is another of its label with the function swapped, as `clean_v2` for `clean_v1`."""
        ours, theirs = (re.sub(r" \d+$", "", name.function) for name in (self.name, other.step))
        options = self.step.options
        if ours == theirs or options.desc or options.library or self.label == function_name(self.step.function):
            return False
        has_swapped = own is not None and (other.step.id in own.replaces or self.name.id in other.replaces)
        may_have_new_rows = has_swapped or (own is None and not self.is_in_chain)
        if other.last.input != self.traits.input and not (may_have_new_rows and other.columns == self.traits.columns):
            return False
        recipe = recipe_of(self.cache.version(other.last.key))
        if other.step in self.upstream or recipe is None or _kind_of(recipe) != _kind_of(self.recipe):
            return False
        use = _squeezed(code_of(recipe)) if LAMBDA in theirs else theirs
        lines = (line.partition("#")[0] for line in scope.calling_lines())
        return not re.search(rf"\.(map|filter)\((\w+\.)*{re.escape(use)}[,)]", _squeezed("".join(lines)))

    def _still_stands(self, code: str) -> bool:
        """Whether another function's code is still in the cell or the file that has this step's."""
        around = _squeezed("".join(linecache.getlines(self._file)))
        others = around.replace(_squeezed(code_of(self.recipe)), "", 1)
        return bool(code) and re.search(rf"{re.escape(_squeezed(code))}[,)]", others) is not None

    def _has_just_run(self, record: Record) -> bool:
        """Whether this same script left a record moments ago. A script tries an edit by running both variants."""
        is_script = self._file == getattr(plain_function(self.step.function), "__globals__", {}).get("__file__")
        is_on_our_input = record.traits.input == self.traits.input or self.label != LAMBDA
        return (
            is_script
            and is_on_our_input
            and any((run.step, run.cache) == (record.step, self.cache) for run in progress.runs)
        )

    @property
    def _file(self) -> str:
        code = getattr(plain_function(self.step.function), "__code__", None)
        return code.co_filename if code else ""

    @cached_property
    def upstream(self) -> set[StepName]:
        """The steps that this process ran on the way to this step's input."""
        return set(_leading_to(set(fingerprints(self.step.source)), self.cache))

    @property
    def is_in_chain(self) -> bool:
        """Whether the step's label is also that of its input, as in `ds = ds.map(...)`."""
        datasets = [view.dataset for view in self.step.source.views]
        return scope.is_named(self.label, datasets) or any(name.label == self.label for name in self.upstream)


def last_label(step: Step) -> str | None:
    """The label under which this project last ran a step's function, if possible on the same input."""
    function = function_name(step.function)
    records = history.records(Cache.open(step.options.cache_dir), most=RECORDS_SEARCHED)
    stem = re.compile(rf"{re.escape(str(step.options.desc or function))}( \d+)?")
    alike = [record for record in records if stem.fullmatch(record.step.function) and record.step.is_here]
    labels = {record.step.label for record in alike if record.traits.input == step.source.identity}
    if labels and function != LAMBDA:
        labels.add(function)  # A call with no name= would run under this one.
    found = [record for record in alike if record.step.label in labels] if labels or function == LAMBDA else alike
    return found[0].step.label if found else None


def _kind_of(recipe: Recipe) -> set[str]:
    return {it.name for it in recipe.ingredients if it.kind == "option"} & {"filter", "generator", "stream"}


def _squeezed(code: str) -> str:
    return "".join(code.split())


def _columns_of(code: str) -> set[str]:
    """The columns that a lambda's code is seen to return."""
    return set(_RETURNED_KEY.findall(code))


def _do_other_jobs(one: str, other: str) -> bool:
    """Whether two lambdas both name the columns that they return, and differ in more than those names."""
    return bool(_columns_of(one) and _columns_of(other)) and _RETURNED_KEY.sub("", one) != _RETURNED_KEY.sub("", other)


def _leading_to(known: set[str], cache: Cache) -> Iterator[StepName]:
    for run in reversed(progress.runs):
        # A function that returns None hands its input back.
        if known.intersection(run.outputs).difference(run.inputs) and run.step and run.cache == cache:
            known = known.difference(run.outputs).union(run.inputs)
            yield run.step

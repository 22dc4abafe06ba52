"""Links this process's steps into a graph, by which step's result each one read."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

from dscache import progress
from dscache.display.report import LOADED
from dscache.fs.files import is_writable
from dscache.progress import Run
from dscache.store import history
from dscache.store.names import short_names


def step_id(run: Run) -> str:
    """The id of a run's step. A save or a folder has no history in the cache, so its name stands for it."""
    kind = "folder" if run.report.action == LOADED else "save"
    return run.step.id if run.step else f"{kind} {run.report.name}"


@dataclass(frozen=True)
class StepNode:
    """A step's latest run. `parents` has, for each step that it read from, the run that gave that result."""

    run: Run
    parents: dict[str, Run]


@dataclass
class Pipeline:
    """The graph of this process's steps. `catch_up` adds the runs that have finished since its last call."""

    runs: list[Run] = field(default_factory=list)
    nodes: dict[str, StepNode] = field(default_factory=dict)  # By step, in the order of their first runs.
    previous: dict[Run, Run] = field(default_factory=dict)  # The same step's run before each run.
    _by_fingerprint: dict[str, Run] = field(default_factory=dict)
    _by_file: dict[str, Run] = field(default_factory=dict)
    _by_folder: dict[str, Run] = field(default_factory=dict)
    _by_count: dict[tuple[str, int | None], Run] = field(default_factory=dict)

    def catch_up(self) -> Pipeline:
        for run in progress.runs[len(self.runs) :]:
            self.runs.append(run)
            self._add(run)
        return self

    def _add(self, run: Run) -> None:
        step = step_id(run)
        parents = {step_id(maker): maker for maker in self._makers(run)}
        if earlier := self.nodes.get(step):
            self.previous[run] = earlier.run
            if any(step == parent or step in self.ancestors(parent) for parent in parents):
                parents = earlier.parents  # A cell such as `ds = ds.map(f)` ran again, on what it had made.
        self.nodes[step] = StepNode(run, parents)
        self._by_fingerprint.update(dict.fromkeys(set(run.outputs) - set(run.inputs), run))
        for path in set(run.output_files) - set(run.input_files):
            self._by_file[path] = self._by_folder[os.path.dirname(path)] = run
        if run.output_files and run.rows_out != run.rows_in:
            self._by_count[os.path.dirname(run.output_files[0]), run.rows_out] = run

    def _makers(self, run: Run) -> list[Run]:
        """The earlier runs whose results a run read.

        They are found by fingerprint or else by file, since a stock step such as `shuffle` changes the fingerprint but
        keeps the files or writes beside them.
        """
        if run.inputs and all(fingerprint in self._by_fingerprint for fingerprint in run.inputs):
            return [self._by_fingerprint[fingerprint] for fingerprint in run.inputs]
        known = [path for path in run.input_files if path in self._by_file]
        other_folders = set(map(os.path.dirname, run.input_files)) - set(map(os.path.dirname, known))
        makers = {self._by_file[path] for path in known}
        makers |= {self._by_folder[folder] for folder in other_folders if folder in self._by_folder}
        # A filter's only file lists its rows, and a shuffle replaces that list. The number of rows still tells.
        if run.input_files and (alike := self._by_count.get((os.path.dirname(run.input_files[0]), run.rows_in))):
            makers.add(alike)
        if not run.input_files:
            makers.update(self._by_columns(run))
        further_up = {ancestor for maker in makers for ancestor in self.ancestors(step_id(maker))}
        return sorted((maker for maker in makers if step_id(maker) not in further_up), key=step_id)

    def _by_columns(self, run: Run) -> list[Run]:
        """The earlier runs whose rows and new columns match a run's input, as after a stock `map` in memory."""
        earlier = (node.run for step, node in self.nodes.items() if step != step_id(run) and node.run.inputs)
        same_rows = (other for other in earlier if other.rows_out == run.rows_in)
        return [other for other in same_rows if other.new_columns and other.new_columns <= run.input_columns]

    def removed(self) -> set[str]:
        """The steps that have been removed from their cache since they ran. A read-only cache never listed them."""
        runs = ((step, node.run) for step, node in self.nodes.items())
        unlisted = (
            (step, it.cache) for step, it in runs if it.cache and it.step and not history.has(it.cache, it.step)
        )
        return {step for step, cache in unlisted if is_writable(cache.root / "steps")}

    def ancestors(self, step: str) -> set[str]:
        return _reached([step], lambda child: self.nodes[child].parents)

    def after(self, steps: Collection[str]) -> list[str]:
        """The other steps that read from these, directly or not."""
        children = defaultdict(list)
        for step, node in self.nodes.items():
            for parent in node.parents:
                children[parent].append(step)
        later = _reached(steps, children.__getitem__).difference(steps)
        return [step for step in self.nodes if step in later]

    def behind(self) -> set[str]:
        """The steps whose input was made by a step that has given another result since."""
        direct = {
            step
            for step, node in self.nodes.items()
            for parent, maker in node.parents.items()
            if self.nodes[parent].run.outputs not in (maker.outputs, ())
        }
        return {*direct, *self.after(direct)}

    def names(self) -> dict[str, str]:
        """For each step, a name that tells it from the others, and that the commands accept."""
        short = short_names(node.run.step for node in self.nodes.values() if node.run.step)
        runs = {step: node.run for step, node in self.nodes.items()}
        return {step: short[run.step] if run.step else run.report.name for step, run in runs.items()}


def _reached(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found, waiting = set[str](), list(starts)
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found

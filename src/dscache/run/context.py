"""What the stages of one run share: the step, its mode, its recipe and its version."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from dscache import scope
from dscache.errors import DscacheError
from dscache.execute.caller import new_attribution
from dscache.keys import Capture
from dscache.observe.attribution import ReadAttribution
from dscache.observe.recorder import under_ignore
from dscache.progress import Progress
from dscache.run.candidates import Offer, usable_chunks
from dscache.run.history import History
from dscache.run.modes import Mode
from dscache.run.naming import LAMBDA
from dscache.run.sync import Sync
from dscache.step import Step, fingerprints
from dscache.step.recipe import function_name
from dscache.store import leases, marks, names
from dscache.store.cache import Cache, Version
from dscache.store.chunks import Chunk
from dscache.store.format import Likeness, dump_likeness
from dscache.store.remote import connection

_ARGUMENTS = ("with_split", "with_indices", "with_rank")


@dataclass
class Context:
    step: Step
    mode: Mode
    capture: Capture
    version: Version
    history: History
    progress: Progress
    sync: Sync
    canonical: list[str] = field(default_factory=list)  # Filled by `note_canonical`.

    @cached_property
    def attribution(self) -> ReadAttribution:
        """The record of what calls have read. The run has one, since a model that a check loaded is not read again."""
        return new_attribution(self.step, self.capture)

    def note(self, text: str, *, urgent: bool = False) -> None:
        """Add a sentence to the verdict. An urgent one is also shown at once, while the step runs."""
        if text:
            self.progress.note(text, urgent=urgent and self.mode.writes)

    def lease(self, version: Version) -> None:
        """Keep clean-up away from a version while this run uses it."""
        if self.mode.writes:
            leases.lease(version)

    def create_version(self) -> None:
        self.lease(self.version)
        likeness = Likeness(self.canonical, self.capture.ignore)
        self.version.create(self.capture.recipe.to_json() | dump_likeness(likeness))
        marks.add(self.version, self.canonical)

    def note_canonical(self) -> None:
        """Work out the step's canonical digests, which a hit does not need. This must come before any call."""
        self.canonical[:] = self.canonical or self.capture.canonical_digests()

    def chunks_of(self, version: Version, offer: Offer | None = None) -> list[Chunk]:
        """The chunks of a version that may serve this run. Notes tell of those that may not."""
        if version.exists():
            self.lease(version)
        is_own = version == self.version
        usable = usable_chunks(version, self.capture.recipe, offer, to_resume=is_own and self.mode.replaces)
        self.note(usable.damage if is_own else "")
        for refusal in usable.refusals:
            self.note(refusal, urgent=True)
        return [self._under_ignore(chunk, excuses=is_own) for chunk in usable.chunks]

    def _under_ignore(self, chunk: Chunk, *, excuses: bool) -> Chunk:
        ignore = self.step.options.ignore
        reads = under_ignore(chunk.reads, ignore, excuses=excuses and bool(ignore))
        return chunk if reads == chunk.reads else replace(chunk, reads=reads)

    def state(self) -> list[str]:
        """The names of what the function is known to change, here or on another machine."""
        return self.version.state() or self.sync.state()

    def allow_for_state(self, names: list[str]) -> None:
        """Have the step run as a plain loop would, and say why."""
        self.step = self.step.as_plain_loop()
        self.note_state(names)

    def note_state(self, names: list[str]) -> None:
        options = self.step.options
        if options.library and options.has_workers:  # Under `datasets`, each worker has state of its own.
            raise DscacheError(f"The function changes {', '.join(names)}, so its calls depend on each other.")
        self.note(
            f"The function changes {', '.join(names)}, so its calls depend on each other: this step always runs whole, "
            f"in order and in one process. {self.capture.advice(names)}",
            urgent=not options.library,
        )


def new_progress(step: Step) -> Progress:
    owner = step.options.library.owner if step.options.library else None
    return Progress(step.options.name or function_name(step.function), step.rows, owner=owner)


def describe(step: Step, mode: Mode, cache: Cache, progress: Progress) -> Context:
    """Work out the step's recipe, and so the version that holds its calls."""
    if step.function is None:
        step = _as_stored(step, cache)
    capture = step.describe()
    scope.check_ignored(capture.unmatched, by_library=bool(step.options.library))
    version = cache.version(capture.recipe.key)
    sync = Sync(connection.current(), version, progress, mode)
    history = History.of(step, progress.name, capture.recipe, version, sync)
    progress.name = _shown_name(step, history)
    progress.notes += [*step.options.notes, *capture.notes]
    if history.own and history.own.fingerprints and history.own.fingerprints == fingerprints(step.source):
        progress.note("The input is this step's own last result, so the function is applied on top of itself.")
    return Context(step, mode, capture, version, history, progress, sync)


def _shown_name(step: Step, history: History) -> str:
    """The step's label, with its function where a chain of steps shares the label, as in `ds = ds.map(...)`."""
    name = history.name
    if step.options.library:
        return name.label
    if name.label == function_name(step.function):
        return name.function if name.label == LAMBDA and step.options.desc else name.label
    return names.full_name(name) if history.namer.is_in_chain else name.label


def _as_stored(step: Step, cache: Cache) -> Step:
    """For a step that has only a `new_fingerprint`: the step with the further arguments that its function once took."""
    for switches in product((False, True), repeat=len(_ARGUMENTS)):
        variant = step.with_options(**{name: True for name, is_on in zip(_ARGUMENTS, switches) if is_on})
        if cache.version(variant.describe().recipe.key).exists():
            return variant
    return step

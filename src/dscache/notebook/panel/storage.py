"""Draws what the cache holds, and removes versions once the user has confirmed a preview."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import ipywidgets as widgets

from dscache import progress
from dscache.commands import removal
from dscache.commands.answers import Answer
from dscache.commands.queries import StepVersion, about_removed, by_step
from dscache.display import markup
from dscache.display.markup import Html, join, quiet, tag
from dscache.display.report import ago, plural, size
from dscache.errors import DscacheError
from dscache.keys import Recipe
from dscache.notebook.panel.elements import (
    MOST,
    button,
    controls,
    div,
    fold,
    heading,
    lambda_code,
    more,
    row,
    show,
    span,
)
from dscache.store.cache import Cache
from dscache.store.format import StepName
from dscache.store.inventory import Entry, LocalInventory, last_changes

MOST_VERSIONS = 20  # Of each step.
MOST_FOLDERS = 4
LONGEST_LAMBDA = 80  # Characters.
CLEAN_UPS: dict[str, dict[str, Any]] = {
    "Leftover files only": {},
    "All but each step's latest version": {"keep": 1},
    "Everything unused for 30 days": {"older_than": 30 * 86400},
}
CHANGED = "The cache has changed since the preview, so nothing was removed."
Removal = Callable[..., Answer]  # It takes `dry_run`.


@dataclass(frozen=True)
class PendingRemoval:
    """A removal that waits for confirmation, with what its preview said."""

    remove: Removal
    preview: Answer

    @property
    def losses(self) -> set[tuple[str, str]]:
        """Each version that a step would lose."""
        data = self.preview.data
        removed = {(version["key"], step) for version in data["removed"] for step in version["steps"]}
        return removed | {(version["key"], version["name"]) for version in data.get("shared", ())}

    @property
    def is_empty(self) -> bool:
        return not self.losses and not self.preview.data["leftovers"]


class Storage:
    def __init__(self) -> None:
        self.size = 0
        self._changes: dict[Cache, object] = {}
        self._contents: set[tuple[str, StepName]] = set()
        self._removals: dict[str, Removal] = {}
        self._offer: PendingRemoval | None = None
        self._list, self._message = widgets.HTML(), widgets.HTML().add_class("dsc-preview")
        self._choice = widgets.Dropdown(options=list(CLEAN_UPS))
        self._choice.observe(lambda _: self._say(""), "value")
        self._ask = controls(self._choice, button("Preview clean-up", self._preview))
        confirm = button("Confirm removal", self._remove, button_style="danger")
        self._confirm = controls(confirm, button("Cancel", lambda: self._say("")))
        self.widget = widgets.VBox([self._list, self._ask, self._message, self._confirm])
        self._say("")

    def is_outdated(self) -> bool:
        """Whether another process has added or removed a version or a step since the last scan."""
        return any(last_changes(cache) != changes for cache, changes in self._changes.items())

    def scan(self) -> None:
        """List the default cache, and under their paths the other folders that this kernel's steps have used."""
        default = Cache.open()
        caches = list(dict.fromkeys([default, *(run.cache for run in reversed(progress.runs) if run.cache)]))
        self._changes = {cache: last_changes(cache) for cache in caches[:MOST_FOLDERS]}
        listings, contents, self._removals, self.size = [], set(), {}, 0
        for cache in self._changes:
            entries, place = LocalInventory(cache).entries, "" if cache == default else f" in {cache.root}"
            steps, titles = by_step(entries), removal.titles(entries)
            self.size += sum(entry.size for entry in entries)
            listings.append(_listing(steps, titles, entries, place))
            self._removals |= {text + place: it for text, it in _removals(cache, steps, titles) if entries}
            contents |= {(use.entry.version.key, step) for step, uses in steps.items() for use in uses}
        self._list.value = str(join(listings))
        if self._removals and list(self._removals) != list(self._choice.options):
            chosen, self._choice.options = self._choice.value, list(self._removals)
            self._choice.value = chosen if chosen in self._removals else self._choice.options[0]
        if contents != self._contents:
            self._contents = contents
            self._say("")
        show(self._ask, bool(self._removals))

    def drop_old_message(self) -> None:
        """Clear the last message, unless it is a preview that still waits for confirmation."""
        if self._offer is None:
            self._say("")

    def _say(self, text: str, offer: PendingRemoval | None = None) -> None:
        self._offer = None if offer is None or offer.is_empty else offer
        self._message.value = str(markup.code(text, most=None)) if text else ""
        show(self._confirm, self._offer is not None)

    def _preview(self) -> None:
        if (remove := self._removals.get(self._choice.value)) is None:  # A click just as the cache was emptied.
            return
        try:
            offer = PendingRemoval(remove, remove(dry_run=True))
        except DscacheError as error:
            self._say(str(error))
        else:
            self._say(offer.preview.text, offer)

    def _remove(self) -> None:
        if self._offer is None:  # A second click, before the button went.
            return
        try:
            outcome, new_offer = _carry_out(self._offer)
        except DscacheError as error:
            outcome, new_offer = str(error), None
        self.scan()
        progress.notify()
        self._say(outcome, new_offer)


def _removals(
    cache: Cache, steps: Mapping[StepName, Sequence[StepVersion]], titles: Mapping[StepName, str]
) -> Iterator[tuple[str, Removal]]:
    """Yield each choice of what to remove from a cache, with its text."""
    yield from ((text, partial(removal.clean_up, cache, **limits)) for text, limits in CLEAN_UPS.items())
    for step, uses in list(steps.items())[:MOST]:
        title = titles.get(step, step.label)
        if step in titles:
            yield f"Step {title}", partial(removal.remove_steps, cache, {step})
        for use in uses[:MOST_VERSIONS]:
            yield f"Version {use.short_key} of {title}", partial(removal.remove_versions, cache, {use.entry.key})


def _carry_out(offer: PendingRemoval) -> tuple[str, PendingRemoval | None]:
    """Remove what a preview named. If more would be removed by now, return a new offer instead."""
    now = PendingRemoval(offer.remove, offer.remove(dry_run=True))
    if now.losses <= offer.losses:
        return offer.remove(dry_run=False, among={key for key, _ in offer.losses}).text, None
    return f"{CHANGED}\n{now.preview.text}", now


def _listing(
    steps: Mapping[StepName, Sequence[StepVersion]],
    titles: Mapping[StepName, str],
    entries: Sequence[Entry],
    place: str,
) -> Html:
    if not entries:
        return join(heading(f"Storage{place}"), quiet("The cache is empty."))
    largest_first = sorted(steps, key=lambda step: -_own_size(steps[step]))
    folds = (_step(titles.get(step, step.label), steps[step], titles) for step in largest_first[:MOST])
    total = f"{plural(sum(not it.is_removed for it in entries), 'version')}, {size(sum(it.size for it in entries))}"
    rest = [more(len(steps), MOST, "step"), quiet(markup.sentence(about_removed(entries)))]
    return join(heading(f"Storage{place}", total), div("list", folds, rest))


def _owner(use: StepVersion) -> StepName:
    """The step under which a version's size is counted. For a shared version, that is the step that used it last."""
    return StepVersion.latest(use.entry).step


def _own_size(uses: Sequence[StepVersion]) -> int:
    return sum(use.entry.size for use in uses if _owner(use) == use.step)


def _step(title: str, uses: Sequence[StepVersion], titles: Mapping[StepName, str]) -> Html:
    latest, own = uses[0], _own_size(uses)
    name = tag("span", span("name", title), " ", span("function", _function(latest)))
    about = _facts(latest, plural(len(uses), "version"), max(use.rows for use in uses))  # The latest may be a trial.
    versions = (_version(use, titles) for use in uses[:MOST_VERSIONS])
    return fold(row(name, about, size(own) if own else "shared"), versions, more(len(uses), MOST_VERSIONS, "version"))


def _function(use: StepVersion) -> str:
    """The name of a step's function, or the code of a lambda."""
    stored = use.entry.version.recipe() if "<lambda>" in use.step.function else None
    code = " ".join(lambda_code(Recipe.from_json(stored)).split()) if stored else ""
    return code[:LONGEST_LAMBDA] + ("…" if len(code) > LONGEST_LAMBDA else "") or use.step.function


def _version(use: StepVersion, titles: Mapping[StepName, str]) -> Html:
    used = f"used {ago(time.time() - use.time)}"
    if _owner(use) == use.step:
        return row(span("code", use.short_key), _facts(use, used, use.rows), size(use.entry.size))
    return row(
        span("code", use.short_key), _facts(use, f"{used} · counted under {titles[_owner(use)]}", use.rows), "shared"
    )


def _facts(use: StepVersion, rest: str, rows: int) -> Html:
    if use.record is None:
        return join(f"no step lists it · {rest}")
    unfinished = Html() if use.finished else join(" ", markup.badge("unfinished", "miss"))
    return join(span("share", plural(rows, "row")), f" · {rest}", unfinished)

"""The parts of the panel, as HTML."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from dscache import markup
from dscache.code.modules import ModuleState
from dscache.commands.listing import by_step
from dscache.keys import Ingredient, Recipe
from dscache.markup import Html, join, quiet, tag
from dscache.notebook import hook, verdict
from dscache.progress import Progress, Run
from dscache.report import Report, ago, duration, plural, size
from dscache.store.history import Record
from dscache.store.inventory import Entry

MOST = 200  # Of any list: parts of a key, changes, modules, steps, versions.


def _cell(*content: str, kind: str = "") -> Html:
    return tag(
        "span", *content, class_=kind, title="" if any(isinstance(c, Html) for c in content) else "".join(content)
    )


def _more(count: int, most: int, noun: str) -> list[Html]:
    return [quiet(f"and {plural(count - most, f'more {noun}')}")] * (count > most)


def _fold(title: str, *content: str | Iterable[str]) -> Html:
    return tag("details", tag("summary", title), tag("div", *content))


def heading(title: str, aside: str = "") -> Html:
    return tag("div", tag("span", title), aside, class_="dsc-heading")


def totals(reports: Sequence[Report], disk: int) -> Html:
    counts, saved = Counter(report.status for report in reports), sum(report.seconds_saved for report in reports)
    figures = {
        "Hits": f"{counts['hit']:,}",
        "Partial hits": f"{counts['partial']:,}",
        "Misses": f"{counts['miss']:,}",
        "Time saved": duration(saved) if saved else "0 s",
        "Disk used": size(disk),
    }
    return tag(
        "div",
        (tag("div", tag("b", value), " ", tag("span", label)) for label, value in figures.items()),
        class_="dsc-totals",
    )


def steps_heading(empty: bool) -> Html:
    words = {"hit": "reused", "miss": "computed", "failed": "failed"}
    legend = (join(tag("i", style=f"background:{markup.tint(colour, 0.9)}"), word) for colour, word in words.items())
    hint = quiet(
        "No step has run yet. Put ",
        tag("code", "%%cached_map"),
        " on top of a cell that calls ",
        tag("code", "map"),
        " or ",
        tag("code", "filter"),
        ", and run it.",
    )
    return join(heading("Steps"), hint) if empty else heading("Steps", tag("span", legend, class_="dsc-legend"))


def _step(name: str, badge: Html, bar: Html, rows: str, *numbers: str) -> Html:
    cells = [_cell(name, kind="dsc-name"), _cell(badge), _cell(bar, kind="dsc-bar"), _cell(rows, kind="dsc-rows")]
    cells += [_cell(number, kind="dsc-number") for number in numbers]
    return tag("div", cells, class_="dsc-step" if numbers else "dsc-step dsc-running")


def step(run: Run) -> Html:
    report = run.report
    counts = {"reused": report.rows_reused, "computed": report.rows_computed, "failed": len(report.failures)}
    bar = markup.bar(
        report.rows_reused, report.rows_computed, len(report.failures), sum(counts.values()) + report.rows_left
    )
    rows = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count) or "no rows"
    return _step(
        report.name, verdict.status(report), bar, rows, duration(report.seconds), size(run.size) if run.size else ""
    )


def running(progress: Progress) -> Html:
    bar = markup.bar(progress.reused, progress.done, progress.failed, progress.total)
    return _step(progress.name, markup.badge("running"), bar, progress.summary)


def detail(run: Run, records: Sequence[Record]) -> Html:
    report = run.report
    changes = [
        markup.change(change, headline=len(report.changes) > 1, shortest_route=2) for change in report.changes[:MOST]
    ]
    summary = report.summary + ". Nothing in its key changed." * (report.status == "hit" and not report.changes)
    folds = []
    if report.failures:
        folds.append(_fold(plural(len(report.failures), "failed row"), markup.failures(report.failures, 50)))
    if run.recipe:
        folds.append(_fold(f"What the key holds ({plural(len(run.recipe.ingredients), 'part')})", _tree(run.recipe)))
    if earlier := [record for record in records if run.recipe and record.key != run.recipe.key]:
        lines = (
            _row(_cell(r.key[:8], kind="dsc-code"), r.last_work.summary, ago(time.time() - r.time))
            for r in earlier[:MOST]
        )
        folds.append(_fold(plural(len(earlier), "other version"), lines, _more(len(earlier), MOST, "version")))
    head = tag("div", tag("b", report.name), " ", verdict.status(report), " ", summary, class_="dsc-title")
    return tag("div", head, changes, markup.notes(report.notes), folds, class_="dsc-detail")


def _row(first: str, middle: str, last: str) -> Html:
    cells = [text if isinstance(text, Html) else _cell(text) for text in (first, middle)]
    return tag("div", cells, _cell(last, kind="dsc-number"), class_="dsc-row")


def _tree(recipe: Recipe) -> Html:
    """Each part under the one that reaches it. Those that are slow to hash always make the list."""
    slow = sorted(recipe.ingredients, key=lambda part: part.seconds < 0.005)[:MOST]
    children, routes = defaultdict(list), {part.route for part in slow}
    for part in (part for part in recipe.ingredients if part in slow):
        children[part.route[:-1] if part.route[:-1] in routes else ()].append(part)
    lines, waiting = [], [(part, 0) for part in reversed(children.pop((), []))]
    while waiting:
        part, depth = waiting.pop()
        lines.append(_part(part, depth))
        waiting += [(child, depth + 1) for child in reversed(children.pop(part.route, []))]
    return join(lines, _more(len(recipe.ingredients), MOST, "part"))


def _part(part: Ingredient, depth: int) -> Html:
    name = tag("span", part.name, class_="dsc-code", title=part.name, style=f"padding-left:{14 * min(depth, 8)}px")
    about = part.where if part.kind in ("function", "class") else part.text.partition("\n")[0][:120]
    cost = f"hashed in {duration(part.seconds)}" if part.seconds >= 0.005 else ""
    return _row(name, " · ".join(filter(None, [part.kind, about])), cost)


def modules(states: Sequence[tuple[ModuleState, list[str]]]) -> Html:
    colours = {"reloaded": "partial", "edited": "miss", "missing": "failed"}
    shown = sorted((pair for pair in states if pair[0].state != "current"), key=lambda pair: pair[0].state)
    rows = []
    for found, steps in shown[:MOST]:
        affects = f"affects {', '.join(steps)}" if steps else "no step uses it"
        state = hook.state_text(found).removeprefix(found.state).strip(" ,:")
        text = _cell(markup.badge(found.state, colours[found.state]), " ", "; ".join(filter(None, [state, affects])))
        rows.append(_row(_cell(found.name, kind="dsc-code"), text, ""))
    calm = (
        f"{plural(len(states), 'module')} of yours, loaded as on disk."
        if states
        else "None of your modules is imported yet."
    )
    return join(
        heading("Modules"),
        tag("div", rows, class_="dsc-modules") if rows else quiet(calm),
        _more(len(shown), MOST, "module"),
    )


def storage(entries: list[Entry]) -> Html:
    steps = sorted(by_step(entries).items(), key=lambda item: -sum(use.entry.size for use in item[1]))
    folds = []
    for name, uses in steps[:MOST]:
        versions = (
            _row(_cell(e.version.key[:8], kind="dsc-code"), f"used {ago(time.time() - e.used)}", size(e.size))
            for e in (use.entry for use in uses[:20])
        )
        about = plural(len(uses), "version") + (f" in {name.project}" if name.project and not name.is_here else "")
        line = _row(_cell(name.label, kind="dsc-name"), about, size(sum(use.entry.size for use in uses)))
        folds.append(tag("details", tag("summary", line), tag("div", versions, _more(len(uses), 20, "version"))))
    listed = tag("div", folds, _more(len(steps), MOST, "step"), class_="dsc-list")
    return join(heading("Storage"), listed if steps else quiet("The cache is empty."))

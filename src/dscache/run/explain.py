"""Says why a step has to compute, by comparing it with its history, and how it could compute less."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from dscache import keys
from dscache.display import words
from dscache.display.report import Change, Report, plural
from dscache.fs.contents import status_of
from dscache.keys.recipe import UPGRADE_VERBS
from dscache.observe.reads import Read, name_of
from dscache.plan import Plan
from dscache.plan.signatures import columns_by_content
from dscache.run import file_texts
from dscache.run.borrow import accept, batches, previous
from dscache.run.context import Context
from dscache.run.history import History
from dscache.run.verdicts import Why, hit_report, work_report
from dscache.step import MapStep, Step
from dscache.store import finished
from dscache.store.finished import ResultPlan
from dscache.store.format import Record
from dscache.store.reads import broken_among
from dscache.tables import equal, hf, media

MOST_READS = 20
CLOCK_LAG_SECONDS = 0.01  # File times come from a coarser clock than the time of a run.


def forecast(context: Context, plan: Plan) -> Report:
    """The report that a step would give if it made a plan's missing calls."""
    if not len(plan.missing):
        report = hit_report(context.progress, plan.rows, plan.seconds)
    else:
        why, rows = explain_plan(context, plan), 0 if context.step.rows is None else plan.missing.rows
        report = work_report(context.progress, why, plan.rows, rows, plan.seconds)
    return replace(report, action="would be computed")


def explain_plan(context: Context, plan: Plan) -> Why:
    """Why a plan lacks calls. Notes suggest the flags that would spare some of them."""
    history, has_state = context.history, bool(context.version.state())
    plan = replace(plan, broken=[*plan.broken, *_edited_media(history.own, context.step, plan)])
    why = _why(history, plan, context.mode.reason or ("the function changes what it captured" if has_state else ""))
    if why.changes and history.is_from_remote and history.records[0].key != context.version.key:
        context.note(f"Compared with the last run that the remote has (project {history.records[0].step.project}).")
    if context.mode.replaces or has_state:
        return why
    token, to_accept = accept.suggestion(context, plan, is_upgrade=any(it.verb in UPGRADE_VERBS for it in why.changes))
    for advice in (previous.suggestion(history, plan), batches.suggestion(context, plan), to_accept):
        context.note(advice, urgent=True)
    return replace(why, accept_token=token)


def _why(history: History, plan: Plan, given_reason: str) -> Why:
    """What has changed since the step's last run: files that it read, its recipe, or else its input."""
    step, recipe = history.step, history.recipe
    last = history.records[0] if history.records else None
    own = history.own or next((record for record in history.records if record.key == recipe.key), None)
    earlier = _last_result(history, plan)
    # A preview or a stopped run may have read a file anew, so that the plan no longer knows of the edit.
    edited = {(read.kind, read.name): read for read in (*plan.broken, *broken_among(earlier.reads if earlier else ()))}
    changes = [file_texts.change_of(read, step.function) for read in islice(edited.values(), MOST_READS)]
    changes = [*dict.fromkeys(changes), *_casts(step, earlier)]
    if len(edited) > MOST_READS:
        changes.append(Change("file", plural(len(edited) - MOST_READS, "more file"), ""))
    is_new_key = plan.is_empty or own is None  # A preview leaves calls, and no record.
    if last and last.key != recipe.key and is_new_key and (before := history.recipe_of(last)):
        changes = file_texts.with_dependencies(keys.compare(before, recipe), before, step.function) + changes
    if reason := given_reason or _unfinished_work(history, own, is_edited=bool(edited)):
        return Why(tuple(changes), reason)
    has_calls = plan.chunks or not plan.is_empty
    if not changes and own and own.traits.input == step.source.identity and has_calls:
        return Why(reason="the cache does not have all the calls of the last run")
    if not changes and last and has_calls:
        changes.append(Change("input", "input", _new_input(step, plan, own)))
    return Why(tuple(changes)) if changes else Why(reason="its results were removed" if last else "first run")


def _last_result(history: History, plan: Plan) -> ResultPlan | None:
    """The facts about the last finished run, if that had today's key and an append cannot explain the missing calls."""
    if (previous := history.previous) is None or previous.last.key != history.version.key:
        return None
    found, rows = finished.load_plan(history.version, previous.last), history.step.rows
    grown = rows - sum(count for _, count in found.input.splits) if found and found.input and rows else 0
    return found if plan.broken or plan.missing.rows > grown else None


def _casts(step: Step, earlier: ResultPlan | None) -> Iterator[Change]:
    """A change for each column that calls read and that has another feature now, such as another sampling rate."""
    for name, text in ((earlier and earlier.features) or {}).items():
        for view in step.source.views[:1]:
            if view.feature_texts.get(name, text) != text:
                old, new = (equal.plain_feature(it) for it in (hf.load_feature(text), view.features[name]))
                if old != new:
                    detail = "\n".join(words.as_lines(repr(old), repr(new)))
                    yield Change("column", f"the column {name}", detail, verb="was cast")


def _unfinished_work(history: History, own: Record | None, *, is_edited: bool) -> str:
    if (own and not own.finished) or (history.step.options.reuse_previous and history.unfinished()):
        return "the last run stopped early"
    if own and own.report.failures and own.rows == history.step.rows and not is_edited:
        return "trying the failed rows again"
    return ""


def _new_input(step: Step, plan: Plan, own: Record | None) -> str:
    count, total = plan.missing.rows, step.rows
    if total is None:
        return f"input has {plural(count, 'new part')}"
    grown = total - (own.rows if own else total - count)
    if grown >= count or (step.stores_batches and grown > 0 and not plan.is_empty):
        return f"input has {plural(min(grown, count), 'new row')}"
    if step.stores_batches:
        return f"input has {plural(count, 'row')} in new or changed batches"
    return f"input has {plural(count, 'new or changed row')}"


def _edited_media(last: Record | None, step: Step, plan: Plan) -> list[Read]:
    """The media files of the missing calls that were written or removed since the last run on the same rows.

    Calls count such files by their content and keep no names, so the names are found by the files' times.
    """
    if not isinstance(step, MapStep) or not last or last.traits.input != step.source.identity:
        return []
    files = dict.fromkeys(_media_of_missing(step, plan))
    return [Read("file", name_of(path), "as it was") for path in files if _is_newer(path, last.time)]


def _media_of_missing(step: MapStep, plan: Plan) -> Iterator[str]:
    columns = columns_by_content(plan.chunks)
    for block in step.source.blocks(plan.missing.listed(), batched=False, names=columns) if columns else ():
        for name in sorted(columns.intersection(block.view.features).difference(block.heavy)):
            paths = media.paths(block.column(name), block.view.features[name])
            yield from media.local_files([path for _, path in paths])


def _is_newer(path: str, time: float) -> bool:
    status = status_of(path)
    return status is None or max(status.st_mtime, status.st_ctime) > time - CLOCK_LAG_SECONDS

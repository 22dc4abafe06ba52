"""Delivers a step's result: one that is stored already, or one that is assembled from a finished plan."""

from __future__ import annotations

from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from itertools import chain

from datasets import Dataset

from dscache.assemble import assemble, load, may_lack_features
from dscache.diffs import sides
from dscache.display.report import Report
from dscache.fs.files import digest_json
from dscache.observe.reads import IN_DOUBT, Read
from dscache.plan import Plan, remember_plan
from dscache.plan.reads import may_be_in_doubt
from dscache.plan.signatures import columns_by_content
from dscache.run import effects, file_texts, verdicts
from dscache.run.compute import Outcome
from dscache.run.context import Context
from dscache.store import locks, refreshes, results
from dscache.store.finished import FinishedRun, LastRuns
from dscache.store.results import Result


def step_lock(context: Context) -> AbstractContextManager[object]:
    """Wait for any other process that is computing this step on this input."""

    def on_wait(holder: str) -> None:
        context.note(f"Waiting for {holder}, which is computing this step.", urgent=True)

    return locks.exclusive(locks.step_lock(context.version, context.step.source.identity), on_wait)


def _result_name(context: Context) -> str:
    """Name the result for this input. `ignore=` counts, since it decides which reads the result must check."""
    step, refreshed = context.step, refreshes.order_of(context.version).last_refresh
    return digest_json([step.source.identity, step.arrangement, refreshed, *sorted(step.options.ignore)])


def stored_result(context: Context) -> Result | None:
    """The stored result for this very input, if all that its calls read is still as it was."""
    version, name = context.version, _result_name(context)
    if refreshes.is_half_done(version):
        context.note("A refresh stopped early, so the earlier results stand. --refresh resumes it.")
    if version.state() or not results.has(version, name):
        return None
    context.lease(version)
    reads: list[Read] = []

    def holds(read: Read) -> bool:
        if len(reads) < results.MOST_LISTED_READS:
            reads.append(read)
        return context.step.source.media_files.holds(read)

    result = results.recall(version, name, holds)
    file_texts.remember(reads if result else ())
    return None if result and may_lack_features(result.layout, context.step.source.views) else result


def recall(context: Context) -> list[Dataset] | None:
    """Deliver the stored result for this very input, if there is one. That takes no pass over the rows."""
    if not (context.mode.recalls and (result := stored_result(context))):
        return None
    _upload(context)
    report = verdicts.hit_report(context.progress, result.rows, result.seconds)
    return _deliver(context, result, report, effects.note_run(context, _run_of(context, result)))


def _upload(context: Context, plan: Plan | None = None) -> None:
    """Upload what the remote lacks of a result. Under `reuse_previous`, some of it lies in earlier versions."""
    used = plan.used_chunks() if plan and context.step.options.reuse_previous else []
    keys = {chunk.folder.parent.name for chunk in used} - {context.version.key}
    context.sync.catch_up(context.history.name, map(context.version.cache.version, keys))


def keep(context: Context, outcome: Outcome) -> Result:
    """Assemble the result, and remember its layout if the same input will give the same again."""
    version, plan = context.version, outcome.plan
    if not version.exists():
        with suppress(OSError):
            context.create_version()
    if context.mode.replaces or not refreshes.is_half_done(version):  # Any run completes one that replaces nothing.
        version.mark_refreshed()
    result = assemble(context.step, plan, version)
    if any(map(may_be_in_doubt, plan.chunks)) and any(read.digest == IN_DOUBT for read in plan.reads):
        context.note("A file changed while the function was reading it, so the calls in doubt are not kept.")
    elif not (version.state() or context.step.options.reuse_previous):
        remember_plan(context.step, plan, version)
        if not outcome.failures:
            _remember(context, result, plan)
    return result


def _remember(context: Context, result: Result, plan: Plan) -> None:
    media = context.step.source.media_files.reads(columns_by_content(plan.chunks))
    if media is not None:
        results.remember(context.version, _result_name(context), result, chain(plan.reads, media))


def finish(context: Context, result: Result, outcome: Outcome) -> list[Dataset]:
    """Deliver a result that has just been assembled, with its verdict."""
    _upload(context, outcome.plan)
    if outcome.why is None:
        report = verdicts.hit_report(context.progress, result.rows, result.seconds)
    else:
        computed = result.rows - outcome.reused
        report = verdicts.work_report(context.progress, outcome.why, outcome.reused, computed, outcome.seconds_saved)
    run, plan = _run_of(context, result), outcome.plan
    sides.remember(context.step, plan, context.version, run, has_failures=bool(outcome.failures))
    file_texts.remember(plan.reads)
    runs = effects.note_run(context, run)
    report = effects.with_effect(context, plan, replace(report, failures=outcome.failures), runs)
    return _deliver(context, result, report, runs)


def _fingerprints(result: Result) -> list[str]:
    return [split.fingerprint if split else "" for split in result.layout.splits]


def _run_of(context: Context, result: Result) -> FinishedRun:
    return FinishedRun.of(context.version.key, context.step.source.identity, _fingerprints(result))


def _deliver(context: Context, result: Result, report: Report, runs: LastRuns) -> list[Dataset]:
    datasets, layout = load(context.step, result.layout, context.version), result.layout
    report = replace(report, seconds=context.progress.seconds, notes=(*report.notes, *layout.notes))
    verdicts.record(context, report, _fingerprints(result))
    verdicts.announce(context, report, datasets, sum(file.size for file in layout.files), runs._replace(probes=None))
    return datasets

"""What a step would compute, and why."""

from __future__ import annotations

from dataclasses import replace

from dscache.display.report import Report
from dscache.plan import Plan
from dscache.run.carrying import as_if_carried_over
from dscache.run.context import Context, describe, new_progress
from dscache.run.planning import explain_plan, make_plan, plan_refresh
from dscache.run.results import stored_result
from dscache.run.verdicts import hit_report, work_report
from dscache.step import Step
from dscache.store.cache import Cache


def explain(step: Step) -> Report:
    """Computes nothing and writes nothing."""
    cache = Cache.open(step.options.cache_dir)
    with cache.keeping_digests(read_only=True):
        context = describe(step, cache, new_progress(step), read_only=True)
        if step.options.mode == "refresh":
            return forecast(context, plan_refresh(context))
        if step.options.mode != "verify" and (result := stored_result(context)):
            return hit_report(context, result.rows, result.seconds)
        return forecast(context, as_if_carried_over(context, make_plan(context)))


def forecast(context: Context, plan: Plan) -> Report:
    if not len(plan.missing):
        report = hit_report(context, plan.rows, plan.seconds)
    else:
        rows = 0 if context.step.rows is None else plan.missing.rows
        report = work_report(context, explain_plan(context, plan), plan.rows, rows, plan.seconds)
    return replace(report, action="would be computed")

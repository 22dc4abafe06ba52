"""Choosing the chunks that may serve a step, and explaining what they leave to do."""

from __future__ import annotations

from dataclasses import replace

from dscache.display.report import plural
from dscache.keys.recipe import UPGRADE_VERBS
from dscache.plan import Plan, match
from dscache.run.accept import offer
from dscache.run.batch_rows import suggest_per_row
from dscache.run.context import Context
from dscache.run.edited_media import edited_since
from dscache.run.reasons import Why
from dscache.run.remote import earlier_chunks, with_remote
from dscache.run.stored import usable_chunks
from dscache.store import chunks, refreshes
from dscache.store.chunks import Chunk


def state_note(context: Context, names: list[str]) -> str:
    return (
        f"The function changes {', '.join(names)}, so its calls depend on each other: this step always runs whole, in "
        f"order and in one process. {context.capture.advice(names)}"
    )


def make_plan(context: Context) -> Plan:
    return _completed(context, [] if context.version.state() else usable_chunks(context, context.version))


def plan_refresh(context: Context) -> Plan:
    """A refresh can only use what an unfinished one has done."""
    if context.version.state():
        return make_plan(context)
    return _completed(context, refreshes.done_so_far(context.version, usable_chunks(context, context.version)))


def _completed(context: Context, own: list[Chunk]) -> Plan:
    plan = match(context.step, own, version=context.version)
    if not context.version.state():
        plan = with_remote(context, plan)
    if names := context.version.state() or context.exchange.state():
        context.note(state_note(context, names), urgent=True)
        return plan
    return _with_previous(context, plan) if context.step.options.reuse_previous else plan


def _with_previous(context: Context, own: Plan) -> Plan:
    previous = [chunk for it in context.past.unfinished() for chunk in earlier_chunks(context, it.key, to_use=True)]
    plan = match(context.step, own.chunks + previous)
    if rows := plan.rows_from(previous):
        context.note(
            f"{plural(rows, 'row')} came from an unfinished run of earlier code. They are served only while "
            "--reuse-previous (reuse_previous=True) is given."
        )
    elif len(plan.missing):
        context.note(
            "--reuse-previous (reuse_previous=True) found no rows to keep. It takes only those of a run that stopped "
            "early, with the same options. After one that finished or skipped rows, --accept carries them over.",
            urgent=True,
        )
    return plan


def explain_plan(context: Context, plan: Plan) -> Why:
    """Why some calls are missing. Notes offer the ways to have fewer."""
    edited = edited_since(context.past.own, context.step, plan)
    why = context.past.explain(replace(plan, broken=[*plan.broken, *edited]))
    if why.changes and context.past.is_from_remote and context.past.records[0].key != context.version.key:
        context.note(
            f"Compared with the last run that the remote has (project {context.past.records[0].step.project})."
        )
    if context.step.options.mode == "refresh" or context.version.state():
        return why
    starts_over = plan.is_empty and not context.step.options.reuse_previous
    if starts_over and any(map(chunks.manifests, context.past.unfinished())):
        context.note(
            "The last run stopped early. If the change only fixes that, --reuse-previous (reuse_previous=True) "
            "keeps the rows that it had done.",
            urgent=True,
        )
    suggest_per_row(context, plan)
    is_upgrade = any(change.verb in UPGRADE_VERBS for change in why.changes)
    return replace(why, accept_token=offer(context, plan, is_upgrade=is_upgrade))

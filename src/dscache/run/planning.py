"""Choosing the chunks that may serve a step, and explaining what they leave to do."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Any

from dscache.plan import Plan, match
from dscache.report import plural
from dscache.run.context import Context
from dscache.run.edited_media import edited_since
from dscache.run.reasons import Why
from dscache.store import chunks, refreshes
from dscache.store.cache import Version
from dscache.store.chunks import Chunk


@dataclass(frozen=True)
class Explained(Plan):
    """A plan, and why it leaves work to do."""

    why: Why = Why()  # noqa: RUF009


def state_note(names: list[str]) -> str:
    return (
        f"The function changes {', '.join(names)}, so its calls depend on each other: this step always runs whole, in "
        f"order and in one process. If that is only a memo, ignore={names!r} restores caching."
    )


def make_plan(context: Context) -> Explained:
    if names := context.version.state():
        context.note(state_note(names), urgent=True)
        return _explained(context, match(context.step, []))
    return _explained(context, _with_previous(context, usable_chunks(context, context.version)))


def plan_refresh(context: Context) -> Explained:
    """A refresh can only use what an unfinished one has done."""
    if context.version.state():
        return make_plan(context)
    done = refreshes.done_so_far(context.version, usable_chunks(context, context.version))
    return _explained(context, _with_previous(context, done))


def usable_chunks(context: Context, version: Version) -> list[Chunk]:
    if version.exists():
        context.lease(version)
    sound, damaged = chunks.load_chunks(version)
    if damaged:
        context.note(
            f"{plural(damaged, 'damaged chunk')} in the cache could not be used; `dscache gc` removes such files."
        )
    return sound


def _with_previous(context: Context, own: list[Chunk]) -> Plan:
    if not context.step.options.reuse_previous:
        return match(context.step, own)
    previous = [chunk for version in context.past.unfinished() for chunk in usable_chunks(context, version)]
    plan = match(context.step, own + previous)
    if rows := plan.rows_from(previous):
        context.note(
            f"{plural(rows, 'row')} came from an unfinished run of earlier code. They are served only while "
            "--reuse-previous (reuse_previous=True) is given."
        )
    elif len(plan.missing):
        context.note(
            "--reuse-previous (reuse_previous=True) found no rows to keep. It takes only those of a run that stopped "
            "early, with the same options.",
            urgent=True,
        )
    return plan


def _explained(context: Context, plan: Plan) -> Explained:
    if not len(plan.missing):
        return Explained(**_fields(plan))
    starts_over = plan.is_empty and not context.step.options.reuse_previous
    if starts_over and any(map(chunks.manifests, context.past.unfinished())):
        context.note(
            "The last run stopped early. If the change only fixes that, --reuse-previous (reuse_previous=True) "
            "keeps the rows that it had done.",
            urgent=True,
        )
    edited = edited_since(context.past.own, context.step, plan)
    return Explained(**_fields(plan), why=context.past.explain(replace(plan, broken=[*plan.broken, *edited])))


def _fields(plan: Plan) -> dict[str, Any]:
    return {field.name: getattr(plan, field.name) for field in fields(Plan)}

"""The one loop of a run: plan, let a stage act on the missing calls, and plan again if that changed anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace

from dscache.plan import Plan, match
from dscache.run.candidates import PLAN_AGAIN, Extra
from dscache.run.context import Context
from dscache.step.sources.spans import Spans
from dscache.store.cache import Version

# A stage is given a plan that lacks calls. It returns None if it changed nothing, an `Extra` to have the step planned
# again, or the final plan.
Stage = Callable[[Plan], Extra | Plan | None]


def complete(
    context: Context,
    stages: Iterable[Stage],
    wanted: Spans | None = None,
    extra: Extra = PLAN_AGAIN,
    scratch: Version | None = None,
) -> Plan:
    """The plan once no call is missing or every stage has had its turn.

    It covers the `wanted` calls or else all, and takes them from `scratch` or else from the step's own version.
    """
    stages = iter(stages)
    while True:
        plan, found = _plan(context, wanted, extra, scratch or context.version), None
        while found is None and len(plan.missing) and (stage := next(stages, None)):
            found = stage(plan)
        if not isinstance(found, Extra):
            return found or plan
        extra += found


def _plan(context: Context, wanted: Spans | None, extra: Extra, version: Version) -> Plan:
    if names := context.state():
        context.allow_for_state(names)
        return match(context.step, [], wanted)
    chunks = [*context.chunks_of(version, extra.offer), *extra.lent, *extra.promised]
    plan = match(context.step, chunks, wanted, version=version if extra == PLAN_AGAIN else None)
    return replace(plan, is_forecast=bool(extra.promised))

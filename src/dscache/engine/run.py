"""One run of a step, from its recipe to its verdict."""

from __future__ import annotations

import functools
import math
import shutil
import time
from contextlib import suppress
from dataclasses import replace
from types import TracebackType
from typing import Any

import numpy as np

from dscache import scope
from dscache.contents import kept_in
from dscache.engine import layout
from dscache.engine.compute import Computation, state_note
from dscache.engine.job import Job, Work
from dscache.engine.layout import Result
from dscache.engine.plan import Plan
from dscache.engine.reasons import Past, pass_on, step_name
from dscache.engine.verify import refuse_difference
from dscache.errors import CacheMiss, DryRunStop, DscacheError
from dscache.files import digest_json, temporary_in, writing
from dscache.observe.credit import IN_DOUBT
from dscache.options import DRY_RUN
from dscache.progress import Progress, Run
from dscache.report import STOPPED, Report, plural
from dscache.store import chunks, cleanup, history, locks
from dscache.store.cache import Cache, Version


def run(work: Work) -> list[Any]:
    """The result, as one dataset for each split."""
    __tracebackhide__ = True
    store = Cache.open(work.options.cache_dir)
    cap = cleanup.configured_cap()
    with kept_in(store.digests), Progress(work.options.name or function_name(work.function), work.rows) as progress:
        attempt = Attempt(work, store, progress)
        token = scope.inside_step.set(True)
        try:
            results = attempt.recall() or attempt.produce()
        except Exception as error:
            if hasattr(error, "dscache_place"):
                raise error.with_traceback(_without_our_frames(error.__traceback__))  # noqa: B904
            raise
        finally:
            scope.inside_step.reset(token)
    if cap is not None and attempt.worked:
        cleanup.apply_cap(store, cap)
    return results


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    """The way from here to the user's function is the same every time, and long."""
    while trace and trace.tb_frame.f_globals.get("__name__", "").startswith("dscache."):
        trace = trace.tb_next
    return trace


def explain(work: Work) -> Report:
    progress = Progress(work.options.name or function_name(work.function), work.rows)
    attempt = Attempt(work, Cache.open(work.options.cache_dir), progress, read_only=True)
    if result := attempt.stored():
        return attempt.report(result.rows, saved=result.seconds)
    return attempt.forecast(attempt.plan())


def function_name(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)) if function is not None else "step"


class Attempt:
    def __init__(self, work: Work, store: Cache, progress: Progress, *, read_only: bool = False) -> None:
        self.work, self.options, self.progress, self.worked = work, work.options, progress, False
        self._read_only = read_only
        self.capture = work.describe()
        scope.check_ignored(self.capture.unmatched)
        self.version = store.version(self.capture.recipe.key)
        step = step_name(work, progress.name, function_name(work.function), self.version.key)
        self.past = Past(work, self.capture.recipe, self.version, step)
        self._own = history.find(store, step, self.version.key)
        self._why: dict[str, Any] = {}
        progress.notes += self.capture.notes
        if self.options.mode != "refresh" and chunks.is_half_refreshed(self.version):
            progress.note("A refresh stopped early, so the earlier results stand. --refresh resumes it.")
        if self._own and self._own.fingerprints == work.fingerprints:
            progress.note("The input is this step's own last result, so the function is applied on top of itself.")

    @property
    def _result_name(self) -> str:
        refreshed = chunks.last_refresh(self.version, before=chunks.refreshing_since(self.version))
        return digest_json([self.work.identity, self.work.arrangement, refreshed])

    def stored(self) -> Result | None:
        if self.options.mode in ("refresh", "verify") or self.version.state():
            return None
        if not (self.version.results / f"{(name := self._result_name)}.json").exists():
            return None
        self._lease(self.version)
        return layout.recall(self.version, name)

    def recall(self) -> list[Any] | None:
        result = self.stored()
        return self._finish(result, self.report(result.rows, saved=result.seconds)) if result else None

    def produce(self) -> list[Any]:
        if self.options.mode in ("cached-only", DRY_RUN):
            return self._produce()
        with locks.exclusive(locks.step_lock(self.version, self.work.identity), self._on_wait):
            return self.recall() or self._produce()

    def _on_wait(self, holder: str) -> None:
        self.progress.note(f"Waiting for {holder}, which is computing this step.", urgent=True)

    def _lease(self, version: Version) -> None:
        if not self._read_only:
            locks.lease(version)

    def plan(self) -> Plan:
        if names := self.version.state():
            self.progress.note(state_note(names), urgent=not self._read_only)
        usable = [] if names else self._usable()
        previous = self.past.unfinished() if self.options.reuse_previous and not names else []
        plan = self.work.plan(usable + [chunk for version in previous for chunk in self._chunks(version)])
        own = sum(chunk.folder == self.version.chunks for chunk in plan.chunks)
        if previous and (rows := self.work.count(plan.done[plan.done["chunk"] >= own])):
            self.progress.note(
                f"{plural(rows, 'row')} came from an unfinished run of earlier code. They are served only while "
                "--reuse-previous (reuse_previous=True) is given."
            )
        if len(plan.missing) or self.options.mode == "verify":
            changes, reason = self.past.explain(plan)
            self._why = {"changes": changes, "reason": reason}
            self._mention_unfinished(plan)
        return plan

    def _usable(self) -> list[chunks.Chunk]:
        """A refresh can only use what an unfinished one has done."""
        if self.options.mode != "refresh":
            return self._chunks(self.version)
        since = chunks.refreshing_since(self.version)
        return [chunk for chunk in self._chunks(self.version) if -chunk.run >= since] if since < math.inf else []

    def _mention_unfinished(self, plan: Plan) -> None:
        starts_over = not self.options.reuse_previous and not len(plan.done)
        if starts_over and any(map(chunks.manifests, self.past.unfinished())):
            self.progress.note(
                "The last run stopped early. If the change only fixes that, --reuse-previous (reuse_previous=True) "
                "keeps the rows that it had done.",
                urgent=not self._read_only,
            )

    def _chunks(self, version: Version) -> list[chunks.Chunk]:
        if version.folder.exists():
            self._lease(version)
        sound, damaged = chunks.load_chunks(version)
        if damaged:
            self.progress.note(
                f"{plural(damaged, 'damaged chunk')} in the cache could not be used; `dscache gc` removes such files."
            )
        return sound

    def forecast(self, plan: Plan) -> Report:
        missing = int((plan.missing[:, 1] - plan.missing[:, 0]).sum()) if self.work.rows is not None else 0
        report = self.report(self.work.count(plan.done), missing, saved=plan.seconds(), worked=bool(len(plan.missing)))
        return replace(report, action="would be computed")

    def _produce(self) -> list[Any]:
        plan, mode = self.plan(), self.options.mode
        if len(plan.missing) and mode == DRY_RUN:
            self.progress.finish(Run(self.forecast(plan)), keep=False)
            raise DryRunStop
        if len(plan.missing) and mode == "cached-only":
            fix = (
                "Pass the function that computes it."
                if self.work.function is None
                else 'Run it without --cached-only (mode="cached-only") to compute it.'
            )
            raise CacheMiss(f"The result is not in the cache.\n{self.forecast(plan)}\n{fix}")
        self.worked, saved, computed, failures = True, plan.seconds(), 0, []
        if len(plan.missing):
            computation = self._compute(plan, self.version)
            plan, saved, failures = computation.finished, computation.plan.seconds(), computation.total.failures
            computed = self.work.count(plan.done) - self.work.count(computation.plan.done)
        elif not self.version.folder.exists():
            with suppress(OSError):
                self.version.create(self.capture.recipe.to_json())
            self._lease(self.version)
        if mode == "refresh" or not chunks.is_half_refreshed(self.version):
            chunks.finish_refresh(self.version)
        result = Result(self.work.assemble(plan, self.version), self.work.count(plan.done), plan.seconds())
        if any(read.digest == IN_DOUBT for read in plan.reads):
            self.progress.note("A file changed while the function was reading it, so the calls in doubt are not kept.")
        elif not failures and not self.version.state() and not self.options.reuse_previous:
            layout.remember(self.version, self._result_name, result, plan.reads)
        if mode == "verify" and computed < result.rows:
            self._verify(plan, result, computed)
            computed, saved = result.rows, 0.0
        report = self.report(result.rows - computed, computed, saved=saved, worked=bool(self._why))
        failed = tuple(self.work.failure(*failure) for failure in sorted(failures))
        return self._finish(result, replace(report, failures=failed))

    def _compute(self, plan: Plan, version: Version) -> Computation:
        self._lease(version)
        version.create(self.capture.recipe.to_json())
        job = Job(self.work, version, chunks.new_run(version, refresh=self.options.mode == "refresh"))
        self.progress.reused = self.work.count(plan.done)
        computation = Computation(job, self.capture, plan, self.progress)
        records = version is self.version
        if records:
            self._record(self._stopped(), None)  # What is found if this process is killed.
        try:
            computation.run(had_state=self.past.had_state())
        except BaseException as error:
            self._note_crash(error)
            self._count_kept(job, plan)
            if records:
                self._record(self._stopped(), None)
            self._announce(self._stopped())
            raise
        return computation

    def _count_kept(self, job: Job, plan: Plan) -> None:
        """Workers commit on their way out, with nobody left to take their receipts."""
        if self.options.num_proc or self.options.executor is not None:
            with suppress(OSError):
                kept = [c for c in map(chunks.read_chunk, chunks.manifests(job.version)) if c and c.run == job.run]
                self.progress.done = self.work.count(self.work.adopt(plan, kept).done) - self.work.count(plan.done)

    def _note_crash(self, error: BaseException) -> None:
        place = getattr(error, "dscache_place", "")
        sentences = [f"Stopped by {type(error).__name__}{f' at {place}' * bool(place)}."]
        if chunks.manifests(self.version) and not self.version.state():
            sentences.append("Finished calls are kept, so running it again resumes.")
            if isinstance(error, Exception):
                sentences.append("After a fix to the function, --reuse-previous (reuse_previous=True) keeps them too.")
        if place and self.options.on_error == "raise" and not isinstance(error, DscacheError):
            sentences.append('If the row is at fault, --on-error skip (on_error="skip") sets it aside.')
        self.progress.note(" ".join(sentences))

    def _stopped(self) -> Report:
        progress = self.progress
        left = max((progress.total or 0) - progress.reused - progress.done, 0)
        report = self.report(progress.reused, progress.done, worked=True)
        return replace(report, rows_left=left, action=STOPPED)

    def _verify(self, plan: Plan, result: Result, computed: int) -> None:
        """Compute the stored calls again, into a cache of their own."""
        with writing(self.version.store.root):
            scratch = Cache(temporary_in(self.version.folder)).version(self.version.key)
        try:
            spans = np.unique(np.stack([plan.done["start"], plan.done["stop"]], 1), axis=0)
            again = self._compute(replace(plan, done=plan.done[:0], missing=spans), scratch).finished
            splits = [source.split for source in getattr(self.work, "sources", ())] or [None]
            fresh = self.work.load(self.work.assemble(again, scratch))
            for cached, new, split in zip(self.work.load(result.layout), fresh, splits):
                refuse_difference(cached, new, split)
        finally:
            shutil.rmtree(scratch.store.root, ignore_errors=True)
        self.progress.note(f"Verified: {plural(result.rows - computed, 'stored row')} came out the same.")

    def report(self, reused: int, computed: int = 0, *, saved: float = 0.0, worked: bool = False) -> Report:
        status: Any = "hit" if not worked else "partial" if reused else "miss"
        times: dict[str, Any] = {"seconds": self.progress.seconds, "seconds_saved": saved}
        notes = tuple(self.progress.notes)
        return Report(self.progress.name, status, reused, computed, notes=notes, **times, **self._why)

    def _finish(self, result: Result, report: Report) -> list[Any]:
        datasets = self.work.load(result.layout)
        report = replace(report, seconds=self.progress.seconds, notes=(*report.notes, *result.layout.notes))
        self._record(report, fingerprints := [table.fingerprint if table else "" for table in result.layout.tables])
        pass_on(self.work, self.past.step, self.version.key, fingerprints)
        self._announce(report, sum(size for _, size, _ in result.layout.files))
        return datasets

    def _record(self, report: Report, fingerprints: list[str] | None) -> None:
        last_work = self._own.last_work if self._own and report.status == "hit" else report
        facts = (fingerprints is not None, self.work.rows or 0, fingerprints or [], self.past.traits)
        history.save(
            self.version.store, history.Record(self.past.step, self.version.key, time.time(), *facts, report, last_work)
        )

    def _announce(self, report: Report, size: int = 0) -> None:
        self.progress.finish(Run(report, self.capture.recipe, self.version.store, self.past.step, size))

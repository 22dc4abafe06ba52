"""Interrupt, kill and race steps at random lines, clean up and damage their store, and compare with a plain loop.

    python tests/stress.py ROUNDS [FIRST_SEED [ROUNDS_AT_ONCE]]

Nothing may be wrong, lost or hung, and an interrupt must leave its process as it was. A seed fixes the jobs, the lines
and the harm. What other threads and processes have done by then still depends on the machine.
"""

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

os.environ["USE_TORCH"] = "0"  # A stream would import torch, after which workers are no longer forked.

import warm
from datasets import disable_progress_bars, load_from_disk
from stress_jobs import KINDS, PART, WORKERS, Job, labelled

import dscache
from dscache import cli, muting, progress, scope
from dscache.execute import chunker
from dscache.execute.interrupts import signal_main_thread
from dscache.fs import contents

EVENTS = ("right", "interrupts", "terminations", "kills", "clean-ups", "files harmed", "refused")
FAULTS = ("wrong", "lost", "hung", "failed", "left behind")
PATIENCE = 60
TRACED = (os.path.dirname(dscache.__file__), contextlib.__file__)
COMMANDS = (["gc"], ["gc", "--max-size", "0"], ["gc", "--keep", "0"], ["rm", "step"])
HAS_PROC = os.path.exists("/proc/thread-self/children")
KILL = getattr(signal, "SIGKILL", signal.SIGTERM)
CONTEXT = multiprocessing.get_context("fork" if warm.CAN_FORK else "spawn")


class Fault(Exception):
    """Its arguments are one of `FAULTS` and the details."""


class Tripwire:
    """Sends a signal when the threads of this process have met `lines` different lines, and run `further` more."""

    def __init__(self, number, lines, further=0):
        self.number, self.lines, self.further = number, lines, further
        self.seen, self.place, self._pid = set(), None, os.getpid()

    def __enter__(self):
        threading.settrace(self._call)
        sys.settrace(self._call)
        return self

    def __exit__(self, *_):
        sys.settrace(None)
        threading.settrace(None)
        self._pid = None

    def _call(self, frame, event, argument):
        is_armed = self.place is None and self._pid == os.getpid()
        return self._line if is_armed and frame.f_code.co_filename.startswith(TRACED) else None

    def _line(self, frame, event, argument):
        if event == "line" and self.place is None:
            self.seen.add((frame.f_code.co_filename, frame.f_lineno))
            if len(self.seen) > self.lines and self._pid == os.getpid():
                self.further -= 1
                if self.further < 0:
                    self.place = "".join(traceback.format_stack(frame, 4))
                    signal_main_thread(self.number)
        return self._line


def prepare(folder):
    """A process that commits and merges all the time, and says nothing."""
    os.chdir(folder)
    os.environ["DSCACHE_DIR"] = str(folder / "cache")
    chunker.CHUNK_SECONDS, chunker.TIMER_SECONDS = 0.003, 0.003
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.stress_log = os.open("finished", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    disable_progress_bars()
    warnings.simplefilter("ignore")


def child(folder, work, *arguments):
    """Leaves the names of what happened in one file, and the details of a fault in another."""
    prepare(folder)
    report = Path(f"{os.getpid()}.report")
    with open(f"{os.getpid()}.details", "w") as details, open(os.devnull, "w") as sys.stdout:
        sys.stderr = sys.stdout
        faulthandler.dump_traceback_later(PATIENCE - 5, file=details)
        try:
            report.write_text(",".join(work(*arguments)))
        except BaseException as error:
            report.write_text(error.args[0] if isinstance(error, Fault) else "failed")
            traceback.print_exc(file=details)
        faulthandler.cancel_dump_traceback_later()


def checked(job):
    """State that begins late and on threads is refused once, and the step then runs in order."""
    try:
        result = job.run()
    except dscache.DscacheError as error:
        if (job.kind, job.workers) != ("late state", "threads") or "not running in order" not in str(error):
            raise
        result = job.run()
    if result[:] != job.expected():
        raise Fault("wrong", result[:])
    return result


def writer(job, wire):
    with Tripwire(*wire) if wire else contextlib.nullcontext():
        checked(job)
    return ["right"]


def cleaner(command, delay):
    time.sleep(delay)
    cli.main(command)
    return ["clean-ups"]


def kernel(job, wire, command):
    """Like a kernel, it lives on after an interrupt, and holds on to the traceback and to results."""
    before, events, tripwire = condition(), [], Tripwire(*wire)
    try:
        try:
            with tripwire:
                checked(job)
            if tripwire.place:  # The signal may still be on its way.
                time.sleep(5)
                raise Fault("failed", "the interrupt was swallowed")
        except KeyboardInterrupt as error:
            sys.last_value, sys.last_traceback = error, error.__traceback__
            events.append("interrupts")
        if changed := [name for name, now in condition().items() if now != before[name]]:
            raise Fault("left behind", changed)
        result = checked(job)
        refuse_repeats(job)
        if command:
            events += cleaner(command, 0)
            if result[:] != job.expected():
                raise Fault("wrong", "a result that was in use")
            checked(replace(job, rows=job.rows + PART))
    except BaseException as error:
        raise error from RuntimeError(f"The signal came at\n{tripwire.place}")
    return [*events, "right"]


def condition():
    """What a step changes only for as long as it runs."""
    return {
        "handlers": [signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)],
        "collector": [gc.isenabled(), gc.get_threshold()],
        "wrappers": [os.stat, os.listdir, threading.Thread.start],
        "muted": muting.is_muted(),
        "in a step": scope.inside_step.get(),
        "digest tables": len(contents._tables),
        "bars": len(progress.running),
        "workers": len(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()) if HAS_PROC else 0,
    }


def refuse_repeats(job, folder=Path()):
    finished = (folder / "finished").read_text().split()
    if job.may_repeat is not None and len(finished) - len(set(finished)) > job.may_repeat:
        raise Fault("lost", finished)


class Round:
    def __init__(self, seed, folder, lines):
        self.seed, self.folder, self.lines = seed, Path(folder), lines
        self.random, self.tally = random.Random(seed), Counter()
        self.job = Job(KINDS[seed % len(KINDS)], PART * self.random.randint(2, 4), self.random.choice(WORKERS))
        self.has_saved = False

    def play(self):
        self.random.choices([self.interrupt, self.terminate, self.race], [6, 1, 3])[0]()
        return self.tally

    def wire(self, number):
        further = self.random.choice([0, 0, self.random.randrange(50), self.random.randrange(2000)])
        return number, self.random.randrange(self.lines[self.job.kind, self.job.workers]), further

    def interrupt(self):
        command = self.random.choice(COMMANDS) if self.random.random() < 0.25 else None
        self.together([(kernel, self.job, self.wire(signal.SIGINT), command)])

    def terminate(self):
        self.together([(writer, self.job, self.wire(signal.SIGTERM))])
        self.together([(writer, self.job, None)])
        try:
            if self.job.kind != "stream":  # Between windows it has no handler, so SIGTERM is a kill.
                refuse_repeats(self.job, self.folder)
        except Fault as fault:
            self.count("lost", fault)

    def race(self):
        """Two writers on overlapping rows, at least one of them killed. A third finishes the job."""
        other = replace(self.job, rows=PART * self.random.randint(2, 4), workers=self.random.choice(WORKERS))
        works = [(writer, self.job, self.wire(KILL)), (writer, other, self.random.choice([None, self.wire(KILL)]))]
        if self.random.random() < 0.4:
            works.append((cleaner, self.random.choice(COMMANDS), self.random.uniform(0, 0.2)))
        self.together(works, deletes=self.random.random() < 0.2)
        self.harm(self.random.randint(0, 4), ("cut", "flip", "delete"))
        self.together([(writer, self.job, None)])

    def together(self, works, *, deletes=False):
        """Only a writer whose files are deleted under it may end in an error."""
        processes = [CONTEXT.Process(target=child, args=(self.folder, *work)) for work in works]
        for process in processes:
            process.start()
        if deletes:
            time.sleep(self.random.uniform(0, 0.2))
            self.harm(3, ("delete",))
        for process in processes:
            process.join(PATIENCE)
            for outcome in self.outcomes(process):
                details = "".join(path.read_text() for path in self.folder.glob(f"{process.pid}.details"))
                self.count("refused" if deletes and outcome == "failed" else outcome, details)
                self.has_saved |= outcome == "right" and self.job.kind == "save"
            process.kill()
        self.check_saved()

    def outcomes(self, process):
        if process.exitcode == 0:
            return (self.folder / f"{process.pid}.report").read_text().split(",")
        return [{None: "hung", -KILL: "kills", -signal.SIGTERM: "terminations"}.get(process.exitcode, "failed")]

    def check_saved(self):
        """Once a save has finished, the folder always loads as one whole dataset."""
        try:
            found = load_from_disk(str(self.folder / "saved"))[:] if self.job.kind == "save" else labelled([])
            is_whole = len(found["n"]) % PART == 0 and found == labelled(range(len(found["n"])))
        except FileNotFoundError:
            is_whole = not self.has_saved
        if not is_whole:
            self.count("wrong", "the saved folder")

    def count(self, outcome, details):
        self.tally[outcome] += 1
        if outcome in FAULTS:
            print(f"seed {self.seed}, {self.job}: {outcome}\n{details}", flush=True)

    def harm(self, count, ways):
        files = sorted(Path(top, name) for top, _, names in os.walk(self.folder / "cache") for name in names)
        files += sorted(self.folder.glob("saved/.dscache-partial/*")) if "cut" in ways else []
        for path in self.random.sample(files, min(count, len(files))):
            with suppress(OSError):
                content, way = bytearray(path.read_bytes()), self.random.choice(ways)
                place = self.random.randrange(len(content) or 1)
                if way == "delete":
                    path.unlink()
                elif way == "cut" or not content:
                    os.truncate(path, place)
                else:
                    content[place] ^= 1
                    path.write_bytes(content)
                self.tally["files harmed"] += 1


class Lines(dict):
    """How many different lines each kind of job meets. Finding out here also warms up what children inherit."""

    def __missing__(self, key):
        home, (kind, workers) = os.getcwd(), key
        with new_folder() as folder, open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere):
            prepare(Path(folder))
            if not any(kind == known for known, _ in self):  # The first run also meets the lines of imports.
                checked(Job(kind, PART, "none"))
                os.environ["DSCACHE_DIR"] += "2"
            with Tripwire(None, sys.maxsize) as counter:
                checked(Job(kind, 3 * PART, workers))
            os.close(sys.stress_log)
            os.chdir(home)
        gc.freeze()  # Otherwise a child's first collection would copy every page of this process.
        return self.setdefault(key, len(counter.seen))


def new_folder():
    return tempfile.TemporaryDirectory(prefix="dscache-stress-", ignore_cleanup_errors=True)


def play(seeds, lines, results):
    tally = Counter()
    try:
        for seed in seeds:
            with new_folder() as folder:
                tally.update(Round(seed, folder, lines).play())
    except BaseException:
        tally["failed"] += 1
        raise
    finally:
        results.put(tally)


def main(rounds, first=0, lanes=2):
    seeds, lines, results = range(first, first + rounds), Lines(), CONTEXT.SimpleQueue()
    for seed in seeds:
        Round(seed, ".", lines).wire(None)
    for lane in range(lanes):
        CONTEXT.Process(target=play, args=(seeds[lane::lanes], lines, results)).start()
    tally = sum((results.get() for _ in range(lanes)), Counter())
    print(f"{rounds} rounds:", ", ".join(f"{tally[name]} {name}" for name in (*EVENTS, *FAULTS)))
    return any(tally[name] for name in FAULTS)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

"""Machines race on one remote and are killed, while its server stops and returns and its objects are damaged.

    python tests/stress_remote.py ROUNDS [FIRST_SEED]

No result may be wrong, nothing may fail or hang, and once the trouble is over a new machine must compute nothing. It
uses a real S3 server if SeaweedFS's `weed` is on PATH, and otherwise a folder, which has no outages.
"""

import multiprocessing
import os
import random
import shutil
import sys
import tempfile
import time
import traceback
import uuid
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec
from datasets import Dataset, disable_progress_bars

import dscache
from dscache.cli import main as command
from dscache.execute import chunker
from dscache.run import sync

RIGHT, WRONG, FAILED, REPEATED = 0, 3, 4, 5
OUTCOMES = {None: "hung", RIGHT: "right", WRONG: "wrong", REPEATED: "repeated"}
FAULTS = ("wrong", "repeated", "hung", "failed")
KINDS = ("map", "batched", "generator")
ROWS, PART, PATIENCE = 600, 50, 120


def stamp(n):
    """The edition stands for something outside that dscache cannot see, and that a refresh picks up."""
    time.sleep(0.001)
    return f"{n} of edition {sys.edition}"


def label(row):
    return {"label": stamp(row["n"])}


def labels(batch):
    return {"label": [stamp(n) for n in batch["n"]]}


def parts(starts):
    for start in starts:
        yield from ({"n": n, "label": stamp(n)} for n in range(start, start + PART))


def perform(kind, rows, **options):
    if kind == "generator":
        return dscache.from_generator(parts, gen_kwargs={"starts": list(range(0, rows, PART))}, **options)
    data = Dataset.from_dict({"n": range(rows)})
    if kind == "batched":
        return dscache.cached_map(data, labels, batched=True, batch_size=10, **options)
    return dscache.cached_map(data, label, **options)


def machine(folder, env, kind, rows, edition, oldest, mode, must_hit):
    """`oldest` is the earliest edition that a result may hold."""
    os.environ.update(env, DSCACHE_DIR=str(folder))
    chunker.CHUNK_SECONDS, sync.UPLOAD_SECONDS, sync.RETRY_SECONDS = 0.03, 0.05, 0.2
    sys.edition, tempfile.tempdir = edition, str(folder.parent)
    disable_progress_bars()
    with open(f"{folder}.log", "a", buffering=1) as log:
        sys.stdout = sys.stderr = log
        try:
            if kind == "gc":
                command(["gc", "--remote", "--yes", *(["--max-size", "0"] if mode == "all" else [])])
                return
            found = [text.split(" of edition ") for text in perform(kind, rows, mode=mode)["label"][:]]
        except Exception:
            traceback.print_exc()
            sys.exit(FAILED)
    if [int(n) for n, _ in found] != list(range(rows)) or min(int(its) for _, its in found) < oldest:
        sys.exit(WRONG)
    sys.exit(REPEATED if must_hit and dscache.history()[-1].rows_computed else RIGHT)


class Round:
    def __init__(self, seed, folder, context, bucket):
        self.seed, self.folder, self.context, self.link = seed, Path(folder), context, bucket and bucket.link
        self.random, self.tally, self.kind = random.Random(seed), Counter(), KINDS[seed % len(KINDS)]
        self.files, self.path = fsspec.filesystem("file"), (self.folder / "remote").as_posix()
        self.env, self.edition = {"DSCACHE_REMOTE": self.path}, 0
        if bucket:
            self.files, self.path, self.env = bucket.files, bucket.path, {**bucket.env, "DSCACHE_REMOTE": bucket.url}

    def play(self):
        self.race("auto")
        self.harm()
        self.race("auto")
        self.settle()
        self.edition = 1
        self.race("refresh")
        self.alone("refresh")
        self.harm()
        self.race("auto", oldest=1)
        self.settle(oldest=1)
        return self.tally

    def start(self, kind, rows=ROWS, *, mode="auto", oldest=0, must_hit=False):
        folder = self.folder / uuid.uuid4().hex
        job = folder, self.env, kind, rows, self.edition, oldest, mode, must_hit
        process = self.context.Process(target=machine, args=job)
        process.start()
        return process, folder

    def race(self, mode, oldest=0):
        sizes = [PART * self.random.randint(4, ROWS // PART) for _ in range(3)]
        started = [self.start(self.kind, rows, mode=mode, oldest=oldest) for rows in sizes]
        if self.random.random() < 0.3:
            started.append(self.start("gc", mode=self.random.choice(["all", "debris"])))
        if self.link and self.random.random() < 0.6:
            time.sleep(self.random.uniform(0, 2))
            self.random.choice([self.link.stop, self.link.hang])()
            time.sleep(self.random.uniform(0, 2))
            self.link.start()
            self.tally["outages"] += 1
        victims = [process for process, _ in started if self.random.random() < 0.4]
        for process in victims:
            time.sleep(self.random.uniform(0, 0.7))
            process.kill()
        for process, folder in started:
            self.judge(process, folder, was_killed=process in victims)

    def alone(self, mode, **expectations):
        self.judge(*self.start(self.kind, mode=mode, **expectations))

    def settle(self, oldest=0):
        """One machine fills the gaps, and the next finds none."""
        self.judge(*self.start("gc", mode="debris"))
        self.alone("auto", oldest=oldest)
        self.alone("auto", oldest=oldest, must_hit=True)

    def judge(self, process, folder, *, was_killed=False):
        process.join(PATIENCE)
        is_killed = was_killed and process.exitcode is not None and process.exitcode < 0
        outcome = "killed" if is_killed else OUTCOMES.get(process.exitcode, "failed")
        process.kill()
        self.tally[outcome] += 1
        if outcome in FAULTS:
            print(f"seed {self.seed}, {self.kind}: {outcome}", Path(f"{folder}.log").read_text(), flush=True)

    def harm(self):
        """A refresh whose mark is gone counts as unfinished, so marks are only damaged."""
        names = sorted(self.files.find(self.path))
        for name in self.random.sample(names, min(self.random.randint(1, 5), len(names))):
            with suppress(FileNotFoundError):
                content, way = bytearray(self.files.cat_file(name)), self.random.choice(["cut", "flip", "delete"])
                place = self.random.randrange(len(content) or 1)
                if way == "delete" and "/refreshes/" not in name:
                    self.files.rm_file(name)
                elif way == "flip" and content:
                    content[place] ^= 1
                    self.files.pipe_file(name, bytes(content))
                else:
                    self.files.pipe_file(name, bytes(content[:place]))
                self.tally["objects harmed"] += 1


def main(rounds, first=0):
    has_server = bool(shutil.which("weed") or os.environ.get("DSCACHE_TEST_S3_PORT"))
    can_fork = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if can_fork else "spawn")
    if can_fork:
        context.set_forkserver_preload(["dscache.api.reroute", "dscache.cli", "s3fs"])
    tally = Counter(dict.fromkeys(["right", "killed", "outages", "objects harmed", *FAULTS], 0))
    with ExitStack() as stack:
        if has_server:
            import buckets

            port = stack.enter_context(buckets.server())
        for seed in range(first, first + rounds):
            with ExitStack() as own:
                folder = own.enter_context(tempfile.TemporaryDirectory(prefix="dscache-", ignore_cleanup_errors=True))
                bucket = own.enter_context(buckets.Bucket(port)) if has_server else None
                tally.update(Round(seed, folder, context, bucket).play())
    counts = ", ".join(f"{count} {name}" for name, count in tally.items())
    print(f"{rounds} rounds with a remote {'on S3' if has_server else 'in a folder'}: {counts}")
    return any(tally[name] for name in FAULTS)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

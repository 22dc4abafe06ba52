"""Kill and race writers at random moments, and damage their store. No result may be wrong, and nothing may hang.

    python tests/stress.py ROUNDS [FIRST_SEED]

A seed fixes the jobs, the delays and the harm. Where a kill lands still depends on the machine.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

from datasets import Dataset, disable_progress_bars, load_from_disk

import dscache
from dscache.execute import chunker
from dscache.store import cleanup
from dscache.store.cache import Cache

WRONG, FAILED, PATIENCE = 3, 4, 90
KINDS = ("map", "batched", "filter", "generator", "save")


def label(row):
    time.sleep(0.0005)
    return {"label": f"row {row['n']}"}


def labels(batch):
    time.sleep(0.005)
    return {"label": [f"row {n}" for n in batch["n"]]}


def odd(row):
    time.sleep(0.0005)
    return row["n"] % 2 == 1


def parts(numbers):
    for start in numbers:
        yield from ({"n": n, **label({"n": n})} for n in range(start, start + 50))


def labelled(numbers):
    return {"n": list(numbers), "label": [f"row {n}" for n in numbers]}


def perform(kind, rows, workers, folder):
    """The result of a job, and what it should be."""
    numbers = range(rows)
    data = Dataset.from_dict({"n": numbers})
    if kind == "filter":
        return dscache.cached_filter(data, odd, num_proc=workers), {"n": list(numbers[1::2])}
    if kind == "generator":
        result = dscache.from_generator(parts, gen_kwargs={"numbers": list(numbers[::50])}, num_proc=workers)
    elif kind == "save":
        result = dscache.save_to_disk(Dataset.from_dict(labelled(numbers)), folder / "saved", max_shard_size=100)
    elif kind == "batched":
        result = dscache.cached_map(data, labels, batched=True, batch_size=10, num_proc=workers)
    else:
        result = dscache.cached_map(data, label, num_proc=workers)
    return result, labelled(numbers)


def writer(kind, rows, workers, folder):
    os.environ["DSCACHE_DIR"] = str(folder / "cache")
    chunker.CHUNK_SECONDS = 0.002  # Commit and merge all the time.
    disable_progress_bars()
    with open(os.devnull, "w") as sys.stderr:
        try:
            if kind == "gc":
                time.sleep(rows / 1000)
                cleanup.collect(Cache.open(), max_size=0)
                return
            result, expected = perform(kind, rows, workers, folder)
            found = result[:]
        except Exception:
            (folder / f"{os.getpid()}.error").write_text(traceback.format_exc())
            sys.exit(FAILED)
    sys.exit(0 if found == expected else WRONG)


class Round:
    def __init__(self, seed, folder, context):
        self.seed, self.folder, self.context = seed, Path(folder), context
        self.random, self.tally = random.Random(seed), Counter()
        self.kind, self.saved = KINDS[seed % len(KINDS)], False

    def play(self):
        self.wave(3, kills=True)
        self.harm(self.random.randint(1, 5), ("cut", "flip", "delete"))
        self.wave(3, kills=True)
        self.wave(2, deletes=True)
        self.harm(self.random.randint(0, 3), ("cut", "flip", "delete"))
        self.wave(2)
        return self.tally

    def wave(self, count, *, kills=False, deletes=False):
        """Only a writer whose files are deleted under it may end in an error."""
        kinds = [self.kind] * count + ["gc"] * (self.random.random() < 0.3)
        jobs = [(kind, 50 * self.random.randint(4, 12), self.random.choice([0, 0, 2]), self.folder) for kind in kinds]
        processes = [self.context.Process(target=writer, args=arguments) for arguments in jobs]
        for process in processes:
            process.start()
        for process in processes:
            time.sleep(self.random.uniform(0, 0.3) * (kills or deletes))
            self.harm(3 * deletes, ("delete",))
            if kills and self.random.random() < 0.7:
                process.kill()
        for process, (kind, *_) in zip(processes, jobs):
            process.join(PATIENCE)
            outcomes = {None: "hung", 0: "right", WRONG: "wrong", FAILED: "refused" if deletes else "failed"}
            outcome = outcomes.get(process.exitcode, "killed" if kills else "failed")
            self.count(outcome, self.folder / f"{process.pid}.error")
            self.saved |= (kind, outcome) == ("save", "right")
            process.kill()
        self.check_saved()

    def check_saved(self):
        """Once a save has finished, the folder always loads as one whole dataset."""
        try:
            found = load_from_disk(str(self.folder / "saved"))[:]
            whole = len(found["n"]) % 50 == 0 and found == labelled(range(len(found["n"])))
        except FileNotFoundError:
            whole = not self.saved
        if not whole:
            self.count("wrong")

    def count(self, outcome, error=None):
        self.tally[outcome] += 1
        if outcome in ("wrong", "hung", "failed"):
            print(f"seed {self.seed}, {self.kind}: {outcome}", error.read_text() if error and error.exists() else "")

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


def main(rounds, first=0):
    quick = "forkserver" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("forkserver" if quick else "spawn")
    if quick:
        context.set_forkserver_preload(["dscache.api.reroute"])
    tally = Counter(dict.fromkeys(["right", "killed", "refused", "files harmed", "wrong", "hung", "failed"], 0))
    for seed in range(first, first + rounds):
        with tempfile.TemporaryDirectory(prefix="dscache-stress-", ignore_cleanup_errors=True) as folder:
            tally.update(Round(seed, folder, context).play())
    print(f"{rounds} rounds:", ", ".join(f"{count} {name}" for name, count in tally.items()))
    return any(tally[name] for name in ("wrong", "hung", "failed"))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

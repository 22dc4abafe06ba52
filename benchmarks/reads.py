"""What it costs to watch files and to check them. Usage: python benchmarks/reads.py [FILES]"""

import os
import sys
import time
from pathlib import Path

from common import scratch, timed
from datasets import Dataset

from dscache import cached_map
from dscache.fs import contents
from dscache.observe.hooks import watching


def size_of(row):
    return {"size": len(Path(row["path"]).read_bytes())}


def make_files(folder, count):
    paths = [os.path.join(folder, f"{number}.txt") for number in range(count)]
    for path in paths:
        Path(path).write_text(path * 20)
    time.sleep(0.1)  # A stamp is not trusted within a tick of the clock.
    return paths


def as_in_a_new_process(function, *arguments):
    contents._recent.clear()
    return timed(function, *arguments)


def digest(table, paths):
    with contents.kept_in(table):
        contents.digest_files(paths)


def switch_on_and_off():
    with watching(size_of):
        pass


def show(name, seconds, baseline, against):
    print(f"{name:<44}{seconds:8.3f} s {seconds / baseline:6.1f}x {against}")


def main(count):
    with scratch() as folder:
        os.environ["DSCACHE_DIR"] = os.path.join(folder, "cache")
        paths, table = make_files(folder, count), Path(folder, "digests")
        data = Dataset.from_dict({"path": paths})
        stats = timed(lambda: [os.stat(path) for path in paths])
        show(f"Digests of {count:,} new files", as_in_a_new_process(digest, table, paths), stats, "os.stat")
        show("Digests of unchanged files", as_in_a_new_process(digest, table, paths), stats, "os.stat")
        stock = timed(data.map, size_of)
        show("A step that reads one file a row", as_in_a_new_process(cached_map, data, size_of), stock, "Dataset.map")
        show("Its hit", as_in_a_new_process(cached_map, data, size_of), stock, "Dataset.map")
        for path in paths:
            os.utime(path)
        time.sleep(0.1)
        for name in ("The first hit after a touch", "The second hit after a touch"):
            show(name, as_in_a_new_process(cached_map, data, size_of), stock, "Dataset.map")
        print(f"Putting the wrappers in place and taking them away: {timed(switch_on_and_off) * 1000:.1f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)

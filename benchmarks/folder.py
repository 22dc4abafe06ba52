"""A folder of many small files through `from_folder`, a map and a save. Run: python benchmarks/folder.py [FILES]"""

import io
import os
import subprocess
import sys
import time
from contextlib import redirect_stderr
from pathlib import Path

import datasets
import PIL.Image
from common import Peak, scratch, timed

import dscache

FILES_IN_A_FOLDER = 1000
LARGE_FILES = 200  # For memory, where bytes count and files do not.
TRIES = 5


def make_photos(root, count, padding=0):
    """Each file is one small picture, with bytes of its own after the end, which decoders ignore."""
    PIL.Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    for number in range(count):
        folder = root / f"{number // FILES_IN_A_FOLDER:03}"
        if number % FILES_IN_A_FOLDER == 0:
            folder.mkdir(parents=True)
        (folder / f"{number:06}.png").write_bytes(picture.getvalue() + os.urandom(8 + padding))
    time.sleep(0.1)  # Files that were written this very moment are not trusted to stay as they are.
    return root


def list_with_stats(root):
    for folder, _, names in os.walk(root):
        for name in names:
            os.stat(f"{folder}/{name}")


def measure(row):
    return {"width": row["image"].width}


def pipeline(root, saved):
    with redirect_stderr(io.StringIO()):
        dscache.save_to_disk(dscache.cached_map(dscache.from_folder(root), measure), saved)


def second_day(root, saved):
    """In a new process, which remembers nothing but what the cache holds."""
    opened = []
    listing = min(timed(list_with_stats, root) for _ in range(TRIES))
    first = timed(pipeline, root, saved)
    seconds = min(timed(pipeline, root, saved) for _ in range(TRIES))
    stages = ", ".join(f"{report.seconds / listing:.1f}x" for report in dscache.history()[-3:])
    sys.addaudithook(lambda event, values: event == "open" and str(values[0]).endswith(".png") and opened.append(1))
    pipeline(root, saved)
    assert {report.status for report in dscache.history()} == {"hit"}
    files = dscache.history()[-1].rows_reused
    print(f"| {files:,} unchanged files, listed with a stat each | {listing:.3g} s | | |")
    print(f"| Through from_folder, a map and a save | {seconds:.3g} s | {seconds / listing:.1f}x ({stages}) | 5x |")
    print(f"| The same, as the first steps of a process | {first:.3g} s | {first / listing:.1f}x | |")
    print(f"| Files opened | {len(opened)} | | 0 |")


def peak_memory(root, saved):
    with Peak() as peak:
        pipeline(root, saved)
    print(peak.bytes)


def in_new_process(function, *arguments):
    command = [sys.executable, __file__, function.__name__, *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def main(files):
    with scratch() as folder:
        home = Path(folder)
        os.environ["DSCACHE_DIR"] = str(home / "cache")
        print("| Work | Measured | Ratio | Target |\n|---|---|---|---|", flush=True)
        pipeline(small := make_photos(home / "small", files), home / "saved")
        print(in_new_process(second_day, small, home / "saved"), end="", flush=True)
        peaks = []
        for padding in (200_000, 2_000_000):
            root = make_photos(home / str(padding), LARGE_FILES, padding)
            peaks.append(int(in_new_process(peak_memory, root, home / f"saved-{padding}")))
        print(f"| Peak memory for 40 MB, then for 400 MB | {peaks[0] >> 20} MiB, {peaks[1] >> 20} MiB | | flat |")


if __name__ == "__main__":
    datasets.disable_progress_bars()
    if len(sys.argv) > 2:
        globals()[sys.argv[1]](*sys.argv[2:])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 100_000)

import os
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool
from pathlib import Path

import pytest

from dscache.observe.hooks import observe, watching


def serve(jobs):
    for name, answers in iter(jobs.get, None):
        answers.put(Path(name).read_text())


def ask(jobs, name):
    jobs.put((name, answers := queue.SimpleQueue()))
    return answers.get()


def names(reads):
    return [read.name for read in reads]


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, queue.LifoQueue])
def test_a_running_thread_counts_if_the_function_can_reach_its_queue(code, kind):
    ours, theirs = kind(), kind()
    code.write("ours.txt", "")
    code.write("theirs.txt", "")
    with ThreadPoolExecutor(2) as pool:
        pool.submit(serve, ours)
        pool.submit(serve, theirs)
        with watching(lambda: ours), observe() as reads:
            ask(theirs, "theirs.txt")
            ask(ours, "ours.txt")
        ours.put(None)
        theirs.put(None)
    assert names(reads) == ["ours.txt"]


@pytest.mark.loads_torch
def test_of_one_pool_only_the_functions_own_tasks_count(code):
    jobs = queue.SimpleQueue()
    code.write("status.txt", "")
    with ThreadPool(2) as pool:
        pool.apply_async(serve, [jobs])
        ask(jobs, "status.txt")
        with watching(pool), observe() as reads:
            ask(jobs, "status.txt")
            pool.apply(os.path.exists, ["a"])
            list(pool.imap(func=os.path.exists, iterable=["b"]))
            pool.starmap(os.path.exists, [["c"]])
        jobs.put(None)
    assert names(reads) == ["a", "b", "c"]


def test_what_a_thread_reads_ahead_between_calls_goes_to_the_next(code):
    jobs = queue.SimpleQueue()
    code.write("next.txt", "")
    with watching():
        with observe():
            threading.Thread(target=serve, args=[jobs]).start()
        ask(jobs, "next.txt")
        with observe() as reads:
            jobs.put(None)
    assert names(reads) == ["next.txt"]

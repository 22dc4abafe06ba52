"""Rate limiters and tables of loaded values are not state, and what only looks like them is."""

import pytest
from keys.verdicts import state_in
from support import calls, last, numbers

from dscache import cached_map

DATA = numbers(5)
LIMITERS = {
    "aiolimiter": """
        import aiolimiter
        limiter = aiolimiter.AsyncLimiter(RATE, 0.01)
        async def fn(row):
            async with limiter:
                return ask(row)
        """,
    "asyncio_throttle": """
        import asyncio_throttle
        class Client:
            def __init__(self):
                self.gate = asyncio_throttle.Throttler(RATE, 0.01)
            async def __call__(self, row):
                await self.gate.acquire()
                return ask(row)
        fn = Client()
        """,
    "ratelimit": """
        from ratelimit import limits, sleep_and_retry
        @sleep_and_retry
        @limits(calls=RATE, period=0.01)
        def fn(row):
            return ask(row)
        """,
    "pyrate_limiter": """
        from pyrate_limiter import Limiter, Rate
        limiter = Limiter(Rate(RATE, 10))
        def fn(row):
            limiter.try_acquire("api")
            return ask(row)
        """,
    "limits": """
        import limits, time
        limiter = limits.strategies.MovingWindowRateLimiter(limits.storage.MemoryStorage())
        rule = limits.parse("99/second")
        def fn(row):
            while not limiter.hit(rule):
                time.sleep(0.01)
            return ask(row)
        """,
    "asyncio": """
        import asyncio, time
        class Pace:
            def __init__(self, rate):
                self.gap, self.next, self.lock = 0.001 / rate, 0.0, asyncio.Lock()
            async def wait(self):
                async with self.lock:
                    now = time.monotonic()
                    delay, self.next = self.next - now, max(now, self.next) + self.gap
                if delay > 0:
                    await asyncio.sleep(delay)
        pace = Pace(RATE)
        async def fn(row):
            await pace.wait()
            return ask(row)
        """,
    "functools": """
        import functools, time
        def limited(rate):
            def decorate(function):
                last = [0.0]
                @functools.wraps(function)
                def inner(*args):
                    time.sleep(max(0, 0.001 / rate - (time.time() - last[0])))
                    result = function(*args)
                    last[0] = time.time()
                    return result
                return inner
            return decorate
        fn = limited(RATE)(ask)
        """,
}
ASK = """
        from support import called
        def ask(row):
            called()
            return {"m": row["n"] + 1}
"""


@pytest.mark.parametrize("library", LIMITERS)
def test_a_limiter_is_no_state_and_its_rate_does_not_count(library, code):
    pytest.importorskip(library)
    fn = code.load(ASK + LIMITERS[library].replace("RATE", "2")).fn
    for function in (fn, fn, code.load(ASK + LIMITERS[library].replace("RATE", "3")).fn):
        assert cached_map(DATA, function)["m"][:] == [1, 2, 3, 4, 5]
        assert "date" not in " ".join(last().notes)
    assert calls() == 5


def test_workers_agree_about_a_limiter_and_a_table(code):
    table = """
        loaded, NAME = {}, "a"
        def both(row):
            if NAME not in loaded:
                loaded[NAME] = [NAME]
            return fn(row) | {"name": loaded[NAME]}
    """
    for _ in range(2):
        cached_map(DATA, code.load(ASK + LIMITERS["functools"].replace("RATE", "2") + table).both, num_proc=2)
    assert calls() == 5


def test_a_limiter_whose_answer_is_returned_counts(code):
    pytest.importorskip("aiolimiter")
    text = "import aiolimiter\nL = aiolimiter.AsyncLimiter({})\ndef fn(row):\n return {{'m': L.max_rate}}"
    assert [cached_map(DATA, code.load(text.format(rate)).fn)["m"][0] for rate in (2, 3)] == [2, 3]


def test_a_limiter_whose_refusal_may_be_caught_counts(code):
    pytest.importorskip("ratelimit")
    text = """
    import ratelimit, time
    @ratelimit.limits(calls={}, period=600)
    def ask():
        return True
    def fn(row):
        try:
            return {{"m": ask()}}
        except Exception:
            time.sleep(0.001)
            return {{"m": False}}
    """
    assert [sum(cached_map(DATA, code.load(text.format(rate)).fn)["m"]) for rate in (2, 3)] == [2, 3]


PACER = """
import time
class Pacer:
    def __init__(self):
        self.count, self.last = 0, 0.0
    def wait(self):
        self.count += 1
        if self.count % 2 and time.time() - self.last < 1:
            time.sleep(0.001)
        self.last = time.time()
        RETURN
pacer = Pacer()
def fn(row):
    return {"m": OUT}
"""
LOOKALIKES = {
    "count that is returned": PACER.replace("RETURN", "return self.count").replace("OUT", "pacer.wait()"),
    "count that is read": PACER.replace("RETURN", "").replace("OUT", "pacer.wait() or pacer.count"),
    "count that is shown": PACER.replace("RETURN", "").replace("OUT", "pacer.wait() or vars(pacer)['count']"),
    "count that is formatted": PACER.replace("RETURN", "").replace("OUT", "pacer.wait() or '{0.count}'.format(pacer)"),
    "budget that skips rows": """
        import time
        used = 0
        def fn(row):
            global used
            used += 1
            if used > 2 + 0 * time.time():
                time.sleep(0.001)
                return {"n": 0}
            return {"n": -1}
        """,
    "path from a row": """
        loaded = {}
        def get(path):
            if path not in loaded:
                loaded[path] = [path]
            return loaded[path]
        def fn(row):
            return {"m": get("a") + get(row["text"])}
        """,
    "entry from a row": """
        loaded, KEY = {}, "a"
        def fn(row):
            if KEY not in loaded:
                loaded[KEY] = row["n"]
            return {"m": loaded[KEY]}
        """,
    "entry from another argument": """
        loaded = {}
        def get(path, size):
            if path not in loaded:
                loaded[path] = [path] * size
            return loaded[path]
        def fn(row):
            return {"m": get("a", 1) if row["n"] else get("a", 2)}
        """,
    "numbering": """
        ids = {}
        def number(name):
            if name not in ids:
                ids[name] = len(ids)
            return ids[name]
        def fn(row):
            return {"m": number("odd") if row["n"] % 2 else number("even")}
        """,
    "first use that shows": """
        loaded, KEY = {}, "a"
        def fn(row):
            is_first = False
            if KEY not in loaded:
                loaded[KEY], is_first = 1, True
            return {"m": is_first}
        """,
    "entry that changes": """
        loaded, KEY = {}, "a"
        def fn(row):
            if KEY not in loaded:
                loaded[KEY] = []
            loaded[KEY].append(1)
            return {"m": len(loaded[KEY])}
        """,
    "entry that only the first call changes": """
        groups, KEY = {}, "a"
        def group(name):
            if name not in groups:
                groups[name] = set()
            return groups[name]
        def fn(row):
            seen = group(KEY)
            is_new = row["n"] // 9 not in seen
            seen.add(row["n"] // 9)
            return {"m": is_new}
        """,
    "limiter that shows itself": """
        import dataclasses, time
        @dataclasses.dataclass
        class Client:
            last: float = 0.0
            def __call__(self, row):
                time.sleep(max(0, self.last + 0.001 - time.time()))
                self.last = time.time()
                return {"m": f"{self}"}
        fn = Client()
        """,
    "entry that counts": """
        loaded, KEY = {}, "a"
        def fn(row):
            if KEY not in loaded:
                loaded[KEY] = 0
            loaded[KEY] += 1
            return {"m": loaded[KEY]}
        """,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_what_only_looks_like_a_limiter_or_a_table_is_state(name, code):
    cached_map(DATA, code.load(LOOKALIKES[name]).fn)
    assert state_in(last())


def test_a_loaded_table_keeps_the_key_until_its_file_changes(code):
    text = """
    loaded = {}
    def fn(row):
        for path in ("a.txt", "b.txt"):
            if path not in loaded:
                with open(path) as file:
                    loaded[path] = [file.read()]
        return {"m": loaded["a.txt"] + loaded["b.txt"]}
    """
    code.write("a.txt", "1"), code.write("b.txt", "2")
    fn = code.load(text).fn
    for function in (fn, fn, code.load(text).fn):
        cached_map(DATA, function)
        assert not state_in(last())
    assert last().status == "hit"
    code.write("b.txt", "3")
    assert cached_map(DATA, code.load(text).fn)["m"][4] == ["1", "3"]

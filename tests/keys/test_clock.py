"""The date is in the key of a step that works from it, and of no other."""

import shutil
import subprocess
import sys
import textwrap

import pytest
from datasets import Dataset
from support import called, calls, child_env, last, numbers

from dscache import cached_map, explain, keys
from dscache.code import source

HEADER = """
from dataclasses import asdict, dataclass, field
import asyncio, functools, datetime as dt, json, logging, random, subprocess, time
from datetime import date, datetime, timedelta, timezone
from time import time as seconds
import numpy as np, pandas as pd
log = logging.getLogger("job")
def ask(text, **options): return json.dumps([text, options])
"""

COUNTS = {
    "age": "def fn(row): return {'age': (date.today() - row['born']).days}",
    "age as a duration": "def fn(row): return {'age': datetime.now() - row['born']}",
    "filter": "fn = lambda row: row['at'] > dt.datetime.utcnow() - timedelta(days=14)",
    "seconds": "def fn(row): return {'days': (time.time() - row['at']) // 86400}",
    "alias": "def fn(row): return {'days': seconds() - row['at']}",
    "default": "def fn(row, clock=time.time): return {'days': clock() - row['at']}",
    "held by an object": """
        class Ages:
            def __init__(self): self.clock = time.time
            def __call__(self, row): return {'age': self.clock() - row['at']}
        fn = Ages()""",
    "pandas": "def fn(row): return {'age': (pd.Timestamp.now() - pd.Timestamp(row['born'])).days}",
    "pandas by word": "def fn(row): return {'age': (pd.to_datetime('today') - row['born']).days}",
    "numpy": "def fn(row): return {'age': np.datetime64('today') - row['born']}",
    "own import": "def fn(row):\n from time import localtime\n return {'age': localtime().tm_year - row['year']}",
    "prompt": "def fn(row): return {'answer': ask(f'It is {date.today()}. ' + row['text'])}",
    "sentence": "def fn(row): return {'system': 'Today is {}'.format(time.strftime('%F'))}",
    "helper": "def today(): return date.today()\ndef fn(row): return {'age': today().year - row['year']}",
    "argument of a helper": "def age(a, b): return a - b\ndef fn(row): return {'age': age(date.today(), row['born'])}",
    "branch": "def fn(row):\n if date.today().weekday() > 4: return {'open': False}\n return {'open': True}",
    "fallback": "def fn(row): return {'end': row['end'] or date.today()}",
    "fallback in a branch": "def fn(row):\n end = row['end']\n if not end: end = date.today()\n return {'end': end}",
    "in place": "def fn(row): row['age'] = date.today().year - row['year']",
    "stamp that is used": "def fn(row):\n row['at'] = date.today()\n return {'age': row['at'] - row['born']}",
    "through a loop variable": """
        def fn(row):
            turns = [{'text': text} for text in row['turns']]
            for turn in turns: turn['day'] = str(date.today())
            return {'answer': ask(turns)}""",
    "set by a helper": """
        def fill(options): options['until'] = date.today()
        def fn(row):
            options = {}
            fill(options)
            return {'answer': ask(row['text'], **options)}""",
    "global": """
        NOW = None
        def fn(row):
            start()
            return {'age': NOW - row['born']}
        def start():
            global NOW
            NOW = datetime.now()""",
    "step named like a method": """
        def encode(row): return {'bytes': row['text'].encode(), 'age': date.today() - row['born']}
        fn = encode""",
    "method named like a library's": """
        class Ages:
            def transform(self, row): return {'x': row['model'].transform(1), 'age': date.today() - row['born']}
        fn = Ages().transform""",
    "cached helper": """
        @functools.cache
        def today(): return date.today()
        def fn(row): return {'age': today() - row['born']}""",
    "frame's query": "def fn(df):\n cutoff = pd.Timestamp.now()\n return df.query('day > @cutoff')",
    "compared with a word": "def fn(df): return df['day'] > 'today'",
    "word in a config": "CFG = {'on': 'today'}\ndef fn(row): return {'age': pd.Timestamp(CFG['on']) - row['born']}",
    "sentence in a format": "def fn(row): return {'system': time.strftime('Current date: %F')}",
    "sentence in a format spec": "def fn(row): return {'system': f'{date.today():Today is %d %B}'}",
    "locals": "def fn(row):\n day = date.today()\n return {'prompt': 'It is {day}'.format(**locals())}",
    "partial": "now = functools.partial(datetime.now, timezone.utc)\nfn = lambda row: {'age': now() - row['born']}",
    "default of a field": """
        @dataclass
        class Context: day: date = field(default_factory=date.today)
        def fn(row): return {'age': Context().day - row['born']}""",
    "field that a method uses": """
        @dataclass
        class Context:
            day: date
            def age(self, born): return self.day - born
        def fn(row): return {'age': Context(date.today()).age(row['born'])}""",
    "end of the month": "def fn(row):\n now = pd.Timestamp.now()\n return {'n': now + pd.offsets.MonthEnd() - now}",
    "seed": "def fn(row):\n random.seed(date.today().toordinal())\n return {'x': random.random()}",
    "day of the year": "def fn(row):\n now = date.today()\n return {'day': (now - now.replace(month=1, day=1)).days}",
    "inner function": "def fn(row):\n age = lambda day: now - day\n now = date.today()\n return {'a': age(row['a'])}",
    "query": "def fn(row): return {'n': row['db'].execute('select count(*) from t where day < current_date')}",
    "program": "def fn(row): return {'a': subprocess.check_output(['date', '+%Y']) > row['year']}",
    "generator": "def fn(days):\n for day in days:\n  if day < date.today(): yield {'day': day}",
    "no source": 'exec(\'def fn(row): return {"age": date.today() - row["born"]}\')',
}

HARMLESS = {
    "stamp": "def fn(row): return {'answer': ask(row['text']), 'at': datetime.now(timezone.utc).isoformat() + 'Z'}",
    "stamps of many kinds": """
        def fn(row):
            now = datetime.now()
            return {**row, 'a': f'{now:%F}', 'b': int(time.time() * 1000), 'c': time.strftime('%F'),
                    'meta': {'d': str(date.today()), 'e': pd.Timestamp.now(), 'f': now.replace(microsecond=0)}}""",
    "stamp in place": "def fn(row):\n row['at'] = time.time()\n row['answer'] = ask(row['text'])\n return row",
    "stamp from a helper": "def now(): return datetime.now().isoformat()\nfn = lambda row: dict(row, at=now())",
    "stamps of a batch": """
        def fn(batch):
            out = {'answer': [], 'at': [], 'day': [str(date.today())] * len(batch['text'])}
            for text in batch['text']:
                out['answer'].append(ask(text))
                out['at'].append(time.time())
            return out""",
    "stamp beside a helper's answer": """
        def timed(text): return ask(text), time.time()
        def fn(row):
            answer, at = timed(row['text'])
            return {'answer': answer.upper(), 'at': at}""",
    "stamps of a generator": "def fn(texts):\n for text in texts: yield {'text': text, 'at': time.time()}",
    "duration": """
        async def fn(row):
            start = datetime.now()
            answer = ask(row['text'])
            return {'answer': answer, 'ms': round((datetime.now() - start).total_seconds() * 1000)}""",
    "decorator that times": """
        def timed(inner):
            def outer(*args):
                start = time.time()
                result = inner(*args)
                log.info('took %s at %s', time.time() - start, datetime.now())
                return result
            return outer
        @timed
        def fn(row): return {'answer': ask(row['text']), 'at': time.time()}""",
    "timer": """
        class Timer:
            def __enter__(self):
                self.start = time.time()
                return self
            def __exit__(self, *_): self.seconds = time.time() - self.start
        def fn(row):
            with Timer() as timer: answer = ask(row['text'])
            return {'answer': answer, 'seconds': timer.seconds}""",
    "deadline": """
        def fn(row):
            deadline = time.time() + 30
            while time.time() < deadline:
                if answer := ask(row['text'], timeout=deadline - time.time()): return {'answer': answer}
            raise TimeoutError(f'at {datetime.now()}')""",
    "logs": """
        def note(text): print(f'[{datetime.now():%X}] {text}')
        def fn(row):
            note(row['text'])
            with open(f'{date.today()}.log', 'a') as file: file.write(json.dumps({'at': time.time(), **row}))
            with open('prompt.txt') as file: return {'answer': json.loads(ask(file.read()))}""",
    "stamp or nothing": "def fn(row): return {'at': datetime.now().isoformat() if row['text'] else ''}",
    "stamp from a method": """
        class Client:
            def now(self): return datetime.now().isoformat()
            def ask(self, row): return {'answer': ask(row['text']), 'at': self.now()}
        client = Client()
        def fn(row): return client.ask(row)""",
    "log through a library's class": """
        from tqdm import tqdm
        def fn(row):
            tqdm.write(time.ctime())
            return {'words': [word for word in tqdm(row['words'])]}""",
    "rows turned into columns": """
        def fn(batch):
            rows = [{'answer': ask(text), 'at': time.time_ns() // 10**6} for text in batch['text']]
            return {key: [row[key] for row in rows] for key in rows[0]}""",
    "rows through a frame": "fn = lambda b: pd.DataFrame([{'a': t, 'at': time.time()} for t in b]).to_dict('list')",
    "pairs turned into columns": """
        def fn(batch):
            answers, times = zip(*[(ask(text), time.time()) for text in batch['text']])
            return {'answer': [answer.upper() for answer in answers], 'at': list(times)}""",
    "stamp in a dataclass": """
        @dataclass
        class Reply:
            text: str
            seconds: float
            at: str = field(default_factory=lambda: datetime.now().isoformat())
        def fn(row): return asdict(Reply(ask(row['text']), seconds=time.time()))""",
    "stamp in JSON": "def fn(row):\n meta = json.dumps({'at': time.time()})\n return {'m': meta}",
    "SQL in a prompt": "def fn(row): return {'a': ask('Like SELECT * FROM t WHERE d > CURRENT_DATE: ' + row['q'])}",
    "pause": "START = 5\ndef fn(row):\n if time.time() < START: time.sleep(START - time.time())\n return {'a': 1}",
    "dates of the row": "def fn(row): return {'a': time.strftime('%F', time.gmtime(row['at'])), 'b': row['at'].time()}",
    "a setting named today": "class Args: today = 3\nargs = Args()\ndef fn(row): return {'age': args.today - row['a']}",
}


def has_date(code, request):
    text, name = HEADER + textwrap.dedent(code), f"<{request.node.name}>"
    source.remember_text(name, text)
    exec(compile(text, name, "exec"), namespace := {"__name__": "__main__"})
    return any(part.name == "today's date" for part in keys.describe(namespace["fn"], {}).recipe.ingredients)


@pytest.mark.parametrize("name", COUNTS)
def test_a_reading_that_can_decide_the_result_counts(name, request):
    assert has_date(COUNTS[name], request)


@pytest.mark.parametrize("name", HARMLESS)
def test_a_reading_that_stamps_logs_or_times_does_not(name, request):
    assert not has_date(HARMLESS[name], request)


JOB = """
from datetime import date, datetime
import dateutil.parser, dscache, jinja2
from datasets import Dataset

def age(row): return {"age": (date.today() - date.fromisoformat(row["day"])).days}
def stamp(row): return {"at": str(datetime.now())}
def render(row): return {"text": jinja2.Template("{{ now().day }}").render(now=CLOCKS[0])}
def parse(row): return {"year": dateutil.parser.parse(row["day"][:4] + " March").day}
def parse_whole(row): return {"year": dateutil.parser.parse(row["day"]).day}
CLOCKS = [datetime.now]

days = Dataset.from_dict({"day": ["2031-03-01", "2031-03-09"]})
print(dscache.cached_map(days, age, num_proc=2)["age"][:])
dscache.cached_map(days, age, ignore=["clock"])
for function in (stamp, render, parse, parse_whole):
    dscache.cached_map(days, function)
print(*(report.status for report in dscache.history()))
"""


@pytest.mark.once
@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
@pytest.mark.thorough
def test_on_another_day_only_the_steps_that_work_from_the_date_compute(tmp_path):
    pytest.importorskip("jinja2")
    (tmp_path / "job.py").write_text(JOB)
    options = {"cwd": tmp_path, "env": child_env(), "capture_output": True, "text": True, "check": True}
    first, later = (
        subprocess.run(["faketime", day, sys.executable, "job.py"], **options)
        for day in ("2031-03-10 12:00", "2031-03-20 12:00")
    )
    assert first.stdout.splitlines()[0] == "[9, 1]"
    assert first.stderr.count('ignore=["clock"]') == 3
    assert later.stdout.splitlines() == ["[19, 11]", "miss hit hit miss miss hit"]
    assert "today's date changed" in later.stderr


def test_rows_that_were_stored_without_the_date_can_be_accepted():
    from datetime import date

    def is_past(row):
        called()
        return {"past": date.today().year > row["n"]}

    cached_map(numbers(20), is_past, ignore=["clock"])  # This gives the key that 0.1.0 had.
    forecast = explain(numbers(20), is_past)
    assert "today's date now counts" in str(forecast)
    assert f"--accept {forecast.accept_token}" in str(forecast)
    calls()
    cached_map(numbers(20), is_past, accept=forecast.accept_token)
    assert (last().status, calls()) == ("hit", 8)


@pytest.mark.loads_torch
@pytest.mark.parametrize(("template", "counts"), [("{{ strftime_now('%F') }}", True), ("{{ messages }}", False)])
def test_a_chat_template_that_writes_the_date_counts(template, counts):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)

    def render(row):
        return {"text": tokenizer.apply_chat_template([{"role": "user", "content": row["q"]}], tokenize=False)}

    assert any(part.name == "today's date" for part in keys.describe(render, {}).recipe.ingredients) == counts
    cached_map(Dataset.from_dict({"q": ["Why?"]}), render)
    assert ("the date counts" in str(last())) == counts

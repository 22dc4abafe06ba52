"""Real models and clients hit in a new process, tried first or not, and miss when a setting that matters changes."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest
from support import calls, run

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")]
MINI = "sentence-transformers/all-MiniLM-L6-v2"
DAY = """
import sys
from datasets import Dataset
import dscache
from support import called

url, changed, harmless = sys.argv[1], "changed" in sys.argv, "harmless" in sys.argv
key, patience = ("made-up-two", 9) if harmless else ("made-up-one", 5)
{setup}

def step(row):
    called()
    return dict(out=ask(row["text"]))

data = Dataset.from_dict(dict(text=["one owl sat in a tree", "two swans swam"]))
if "try" in sys.argv:
    ask("a trial")
dscache.cached_map(data, step)
dscache.cached_map(data, step)
with open("seen", "a") as seen:
    print(*dscache.history(), file=seen)
"""
# Importing is most of the time, so one interpreter imports, and forks for each of its days.
DAYS = """
import os, sys
import support
sys.path = [entry for entry in sys.path if entry != os.path.dirname(support.__file__)]  # It has a `kernels` too.
os.environ["NO_PROXY"] = "127.0.0.1"
import datasets, dscache, {library}
getattr({library}, "pipeline", None)
for words in sys.argv[2:]:
    if os.fork() == 0:
        sys.argv[2:] = words.split()
        exec(compile(open("day.py").read(), "day.py", "exec"))
        sys.exit()
    assert os.wait()[1] == 0
"""
SETUPS = {
    "sentence_transformers": f"""
from sentence_transformers import SentenceTransformer
model = SentenceTransformer({MINI!r})
if changed:
    model.max_seq_length = 4
def ask(text):
    return model.encode(text)""",
    "transformers": f"""
from transformers import pipeline
extract = pipeline("feature-extraction", model={MINI!r}, truncation=True)
if changed:
    extract.tokenizer.model_max_length = 4
def ask(text):
    return extract(text)[0][-1]""",
    "openai": """
import openai
client = openai.OpenAI(base_url=url + ("/v2" if changed else "/v1"), api_key=key)
if harmless:
    client = client.with_options(timeout=patience, max_retries=0)
def ask(text):
    return client.chat.completions.create(model="m", messages=[dict(role="user", content=text)]).id""",
    "anthropic": """
import anthropic
extra = dict(timeout=patience, max_retries=0) if harmless else dict()
client = anthropic.Anthropic(base_url=url, api_key=key, default_headers={"anthropic-beta": str(changed)}, **extra)
def ask(text):
    return client.messages.create(model="m", max_tokens=9, messages=[dict(role="user", content=text)]).id""",
    "httpx": """
import httpx
client = httpx.Client(
    base_url=url, params=dict(v=changed, api_key=key), headers={"Authorization": "Bearer " + key}, timeout=patience,
    limits=httpx.Limits(max_connections=patience),
)
def ask(text):
    return client.post("/", json=text).json()["id"]""",
    "requests": """
import requests
session = requests.Session()
session.auth = ("me", key)
session.headers.update({"X-Api-Key": key, "X-Model": str(changed)})
if harmless:
    session.mount(url, requests.adapters.HTTPAdapter(max_retries=3, pool_maxsize=2))
def ask(text):
    return session.post(url, json=text).json()["id"]""",
}


class Answer(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"id": "answer", "choices": [], "content": []}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Set-Cookie", f"visit={id(self)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.loads_torch
@pytest.mark.parametrize("library", SETUPS)
def test_only_a_setting_that_matters_costs_calls(library, url, tmp_path):
    if not find_spec(library) or ("transformers" in library and not find_spec("torch")):
        pytest.skip(f"needs {library}")

    (tmp_path / "day.py").write_text(DAY.format(setup=SETUPS[library]))
    run(tmp_path, DAYS.format(library=library), url, "", "try changed")
    assert calls() == 2 + 2, (tmp_path / "seen").read_text()
    run(tmp_path, DAYS.format(library=library), url, "try harmless", "changed", fresh=True)
    assert calls() == 0, (tmp_path / "seen").read_text()

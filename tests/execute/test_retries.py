"""`retries` waits as a server asks, and leaves alone what it has refused for good."""

import asyncio
import json
import multiprocessing
import signal
import sys
import threading
import time
import urllib.request
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import nullcontext
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import last, numbers, wait_for

from dscache import DscacheError, cached_map
from dscache.execute import retries


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        with self.server.lock:
            self.server.asked.append(self.path)
            status, headers, *body = self.server.answer(self.path)
        content = json.dumps(body[0] if body else {}).encode()
        self.send_response(status)
        for name, value in {**headers, "content-type": "application/json", "content-length": len(content)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.lock, server.url = [], threading.Lock(), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def limit_once(server, seconds, after=1, status=429):
    """Returns the requests that it has turned away."""
    ends, refused = [], []

    def answer(path):
        if len(server.asked) > after and not ends:
            ends.append(time.monotonic() + seconds)
        if not ends or (left := ends[0] - time.monotonic()) <= 0:
            return 200, {}
        refused.append(path)
        return status, {"Retry-After-Ms": 1000 * left}

    server.answer = answer
    return refused


def ask(row, url):
    with urllib.request.urlopen(f"{url}/{row['n']}") as response:
        return {"status": response.status}


async def ask_async(row, url):
    return await asyncio.to_thread(ask, row, url)


def run(server, rows, function=ask, **options):
    return cached_map(numbers(rows), function, fn_kwargs={"url": server.url}, on_error="skip", **options)


@pytest.mark.forks
@pytest.mark.parametrize("way", ["loop", "async", "threads", "fork", "spawn"])
def test_all_calls_wait_for_the_pause_and_no_row_is_dropped(server, way, monkeypatch):
    if way == "spawn":
        monkeypatch.setenv("DSCACHE_START_METHOD", way)
    refused = limit_once(server, 1.0, after=3, status=503 if way == "loop" else 429)
    with ThreadPoolExecutor(3) if way == "threads" else nullcontext() as threads:
        options = {"executor": threads, "num_proc": 2 if way in ("fork", "spawn") else None}
        result = run(server, 12, ask_async if way == "async" else ask, retries=1, max_concurrency=3, **options)
    assert len(result) == 12 and 1 <= len(refused) <= 3
    assert "The server limits the rate of calls, so all of them wait for 1 s." in last().notes


@pytest.mark.forks
@pytest.mark.parametrize("has_executor", [False, True])
@pytest.mark.thorough
def test_a_worker_that_was_not_turned_away_itself_waits_too(server, has_executor):
    times = []

    def answer(_):
        times.append(time.monotonic())
        return (429, {"Retry-After": 1}) if len(times) == 6 else (200, {})

    server.answer = answer
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) if has_executor else nullcontext() as pool:
        assert len(run(server, 40, retries=1, executor=pool, num_proc=None if pool else 2)) == 40
    assert sum(times[5] + 0.5 < moment < times[5] + 1 for moment in times) == 0 and times[-10] > times[5] + 1


def test_waiting_costs_no_try_while_other_calls_get_through(server):
    window = [0.0, 0]

    def answer(_):
        if time.monotonic() > window[0]:
            window[:] = time.monotonic() + 0.2, 0
        window[1] += 1
        return (200, {}) if window[1] <= 3 else (429, {"Retry-After": 0.2})

    server.answer = answer
    assert len(run(server, 15, ask_async, retries=2, max_concurrency=15)) == 15


@pytest.mark.parametrize(
    ("answer", "requests"),
    [
        *(((status, {}), 1) for status in (400, 401, 403, 404, 422)),
        *(((status, {}), 2) for status in (408, 409, 425, 500, 503)),
        *(
            ((status, {"Retry-After": value}), 2)
            for status, value in ((403, 0), (429, -1), (503, "soon"), (503, "nan"))
        ),
    ],
)
def test_only_a_request_that_may_pass_is_tried_again(server, answer, requests):
    server.answer = lambda path: answer if path == "/1" else (200, {})
    assert len(run(server, 2, retries=1)) == 1 and server.asked.count("/1") == requests


@pytest.mark.parametrize("function", [ask, ask_async])
def test_a_pause_that_is_too_long_stops_the_step_and_keeps_its_rows(server, function):
    server.answer = lambda path: (429, {"Retry-After": 86_400}) if path == "/2" else (200, {})
    with pytest.raises(DscacheError, match=r"wait for 24 h.*10 min"):
        run(server, 5, function, retries=3, max_concurrency=1)
    server.answer = lambda _: (200, {})
    assert len(run(server, 5, function, max_concurrency=1)) == 5
    assert server.asked == ["/0", "/1", "/2", "/2", "/3", "/4"]


@pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")
@pytest.mark.parametrize("way", ["loop", "async", "threads"])
def test_rows_are_committed_during_a_pause_and_an_interrupt_ends_it(server, way, cache, monkeypatch):
    def interrupt():
        wait_for(lambda: "/1" in server.asked and list(cache.rglob("chunks/*.json")))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr("dscache.execute.chunker.CHUNK_SECONDS", 0.5)
    function = ask_async if way == "async" else ask
    server.answer = lambda path: (200, {}) if path == "/0" else (429, {"Retry-After": 500})
    threading.Thread(target=interrupt).start()
    with ThreadPoolExecutor(1) if way == "threads" else nullcontext() as threads, pytest.raises(KeyboardInterrupt):
        run(server, 3, function, retries=1, max_concurrency=1, executor=threads)
    assert not last().failures
    server.answer = lambda _: (200, {})
    assert len(run(server, 3, function)) == 3 and sorted(server.asked) == ["/0", "/1", "/1", "/2"]


def test_a_server_that_limits_for_ever_stops_the_step(server, monkeypatch):
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 1.0)
    server.answer = lambda _: (429, {"Retry-After": 0.2})
    with pytest.raises(DscacheError, match="run the step again later"):
        run(server, 1000, retries=1)
    assert len(server.asked) < 10


def by_httpx(url):
    pytest.importorskip("httpx").get(url).raise_for_status()


def by_requests(url):
    pytest.importorskip("requests").get(url).raise_for_status()


def by_aiohttp(url):
    async def get():
        async with pytest.importorskip("aiohttp").ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def by_openai(url):
    pytest.importorskip("openai").OpenAI(base_url=url, api_key="none", max_retries=0).models.list()


def by_anthropic(url):
    pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none", max_retries=0).models.list()


def by_the_hub(url):
    utils = pytest.importorskip("huggingface_hub.utils")
    utils.hf_raise_for_status(utils.get_session().get(url))


def by_botocore(url):
    config = pytest.importorskip("botocore.config").Config(retries={"total_max_attempts": 1}, defaults_mode="legacy")
    keys = {"aws_access_key_id": "none", "aws_secret_access_key": "none"}
    session = pytest.importorskip("botocore.session").get_session()
    session.create_client("dynamodb", "us-east-1", endpoint_url=url, config=config, **keys).list_tables()


def wrapped(url):
    try:
        urllib.request.urlopen(url)
    except OSError as error:
        raise RuntimeError("The request failed") from error


def outcome(server, client, *answer):
    """Whether the call would get another try, and the whole seconds that all calls would wait."""
    server.answer = lambda _: answer
    with pytest.raises(Exception) as caught:
        client(server.url)
    goes_on = retries.Tries(1, pause := retries.Pause()).go_on_after(caught.value)
    return goes_on, round(max(pause.end - time.monotonic(), 0), -1)


@pytest.mark.parametrize(
    "client", [by_httpx, by_requests, by_aiohttp, by_openai, by_anthropic, by_the_hub, by_botocore, wrapped]
)
@pytest.mark.thorough
def test_the_errors_of_common_clients_are_understood(server, client):
    assert outcome(server, client, 429, {"Retry-After": 60}) == (True, 60)
    assert outcome(server, client, 503, {"Retry-After": formatdate(time.time() + 90, usegmt=True)}) == (True, 90)
    assert outcome(server, client, 404, {}) == (False, 0)


@pytest.mark.parametrize("client", [by_httpx, by_requests, by_openai])
@pytest.mark.thorough
def test_a_quota_that_is_used_up_is_final(server, client):
    assert outcome(server, client, 429, {}, {"error": {"code": "insufficient_quota"}}) == (False, 0)


def test_aws_throttles_with_a_400(server):
    assert outcome(server, by_botocore, 400, {}, {"__type": "ThrottlingException"})[0]

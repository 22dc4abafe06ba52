import os
import shutil
import signal
import sys

import pytest
from hypothesis import HealthCheck, settings
from kernels import Kernel

from dscache import progress, scope
from dscache.store import leases

os.environ.update(HF_DATASETS_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell ignores it for a job in the background.
settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has a cache folder of its own."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("DSCACHE_DIR", str(folder))
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
    for name in (
        "DSCACHE_DISABLE",
        "DSCACHE_MAX_SIZE",
        "DSCACHE_START_METHOD",
        "DSCACHE_REMOTE",
        "DSCACHE_REMOTE_READ_ONLY",
    ):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("dscache.store.remote.connection._chosen", [])
    monkeypatch.setattr(progress, "new_display", progress.TextDisplay)  # A test may load the extension in this process.
    progress.runs.clear()
    monkeypatch.setattr(scope, "namespace", None)
    yield folder
    if workers := sys.modules.get("dscache.execute.workers.process_pool"):
        workers.end_idle_workers()
    while leases._leases:  # Each holds a file open until the process ends, and there is one for every cache.
        leases._leases.popitem()[1]._end(os.getpid())


@pytest.fixture
def kernel(request, tmp_path, cache, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("HF_DATASETS_DISABLE_PROGRESS_BARS")
    started = Kernel(tmp_path, fresh=bool(request.node.get_closest_marker("fresh_kernel")))
    yield started
    started.stop()


@pytest.fixture(scope="session")
def s3_server():
    """The port of the S3 server that `.ci/run` has started, or else of one for this session."""
    if not os.environ.get("DSCACHE_TEST_S3_PORT"):  # With that set, nothing is skipped.
        pytest.importorskip("s3fs")
        if not shutil.which("weed"):
            pytest.skip("no S3 server: install SeaweedFS, so that `weed` is on PATH")
    import buckets

    with buckets.server() as port:
        yield port


@pytest.fixture
def s3(s3_server, monkeypatch):
    """An empty `buckets.Bucket`. S3 clients in this process and in those that it starts go there, and nowhere else."""
    import buckets
    import s3fs

    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
        monkeypatch.delenv(name)
    with buckets.Bucket(s3_server) as bucket:
        for name, value in bucket.env.items():
            monkeypatch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()  # An instance keeps the endpoint that it first used.
        yield bucket


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3_server" in item.fixturenames:
            item.add_marker(pytest.mark.slow)

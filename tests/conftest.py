import os
import signal

import pytest
from hypothesis import HealthCheck, settings
from kernels import Kernel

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
    for name in ("DSCACHE_DISABLE", "DSCACHE_MAX_SIZE", "DSCACHE_START_METHOD"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def kernel(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("HF_DATASETS_DISABLE_PROGRESS_BARS")
    started = Kernel(tmp_path)
    yield started
    started.stop()

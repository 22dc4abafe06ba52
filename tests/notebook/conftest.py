import pytest
from kernels import Kernel


@pytest.fixture
def kernel(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("HF_DATASETS_DISABLE_PROGRESS_BARS")
    started = Kernel(tmp_path)
    yield started
    started.stop()

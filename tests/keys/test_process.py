"""Seeds and settings of the process count, and reach the places where the function runs."""

import decimal
import io
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from datasets import Dataset, Image
from hypothesis import given, settings
from hypothesis import strategies as st
from support import last, numbers, run

from dscache import cached_map
from dscache.keys.implicit import seeds


@pytest.fixture(autouse=True)
def unseeded():
    yield
    random.seed()
    np.random.seed()


@settings(max_examples=25)
@given(st.integers(0, 2**70), st.integers(0, 2000))
def test_a_seed_is_found_however_much_was_drawn(seed, draws):
    random.seed(seed)
    np.random.seed(seed % 2**32)
    random.choices("a", k=draws)
    np.random.rand(draws)
    assert (seeds.seed_of("random"), seeds.seed_of("numpy")) == (seed, seed % 2**32)


@pytest.mark.loads_torch
@pytest.mark.parametrize(
    ("library", "seed", "draw"),
    [("random", "seed", "random()"), ("numpy.random", "seed", "rand()"), ("torch", "manual_seed", "rand(1).item()")],
)
def test_a_step_that_draws_follows_the_seed(code, library, seed, draw):
    module = pytest.importorskip(library)
    fn = code.load(f"import {library}\ndef fn(row): return {{'out': {library}.{draw}}}").fn

    def status(value):
        getattr(module, seed)(value) if value else module.seed()
        cached_map(numbers(2), fn)
        return last().status

    assert [status(value) for value in (None, None, 1, 1, 2)] == ["miss", "hit", "miss", "hit", "miss"]
    assert last().changes[0].detail == "1 -> 2"
    cached_map(numbers(2), fn)
    assert last().status == "hit"


def test_a_sample_of_pandas_follows_the_seed_of_numpy():
    frame = pytest.importorskip("pandas").DataFrame({"n": range(100)})
    for seed in (1, 2):
        np.random.seed(seed)
        cached_map(numbers(2), lambda row: {"out": int(frame.sample()["n"].iloc[0])})
    assert last().changes[0].name == "numpy.seed"


def test_a_step_that_seeds_from_its_row_does_not_follow_the_seed():
    def fn(row):
        random.seed(row["n"])
        return {"out": random.random()}

    for seed in ("one", "two"):
        random.seed(seed)
        cached_map(numbers(2), fn)
    assert last().status == "hit"


def test_the_settings_of_pil_count_for_a_column_of_images(monkeypatch):
    pil, files = pytest.importorskip("PIL.Image"), pytest.importorskip("PIL.ImageFile")
    pil.frombytes("L", (64, 64), random.Random(0).randbytes(4096)).save(whole := io.BytesIO(), "JPEG")
    data = Dataset.from_dict({"image": [{"bytes": whole.getvalue()[:1500], "path": None}]}).cast_column(
        "image", Image()
    )

    def width(row):
        try:
            return {"out": row["image"].width}
        except OSError:
            return {"out": 0}

    assert cached_map(data, width)["out"][0] == 0
    monkeypatch.setattr(files, "LOAD_TRUNCATED_IMAGES", True)
    assert cached_map(data, width)["out"][0] == 64


def third(row):
    return {"out": f"{decimal.Decimal(1) / 3} {np.array([1 / 3])}"}


async def third_later(row):
    return third(row)


@pytest.mark.forks
@pytest.mark.parametrize("where", ["thread", "loop", "spawned"])
def test_settings_reach_the_place_where_the_function_runs(where, monkeypatch):
    monkeypatch.setenv("DSCACHE_START_METHOD", "spawn")
    with ThreadPoolExecutor(1) as pool:
        options = {"thread": {"executor": pool}, "loop": {}, "spawned": {"num_proc": 1}}[where]
        with decimal.localcontext(decimal.Context(prec=2)), np.printoptions(precision=1):
            result = cached_map(numbers(2), third_later if where == "loop" else third, **options)
        assert result["out"][:] == ["0.33 [0.3]"] * 2
        assert pool.submit(third, {}).result() == third({})


@pytest.mark.loads_torch
@pytest.mark.parametrize("where", ["thread", "loop", pytest.param("spawned", marks=pytest.mark.slow)])
def test_autocast_counts_and_travels_with_grad_mode(where):
    torch = pytest.importorskip("torch")

    def modes(row):
        return {"out": f"{(torch.ones(1, 1) @ torch.ones(1, 1)).dtype} {torch.is_grad_enabled()}"}

    async def modes_later(row):
        return modes(row)

    with ThreadPoolExecutor(1) as pool:
        options = {"thread": {"executor": pool}, "loop": {}, "spawned": {"num_proc": 1}}[where]
        function = modes_later if where == "loop" else modes
        with torch.no_grad(), torch.autocast("cpu"):
            assert cached_map(numbers(1), function, **options)["out"][0] == "torch.bfloat16 False"
        assert cached_map(numbers(1), function, **options)["out"][0] == "torch.float32 True"


PRECISIONS = [
    "backends.fp32_precision = 'tf32'",
    "backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('medium'); backends.cuda.matmul.allow_tf32 = False",
    "backends.cudnn.allow_tf32 = False",
]
WITH_PRECISION = """
import torch
from torch import backends
from datasets import Dataset
import dscache

def precision(row):
    return {"out": [it.fp32_precision for it in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv)]}

def step(**options):
    result = dscache.cached_map(Dataset.from_dict({"n": [1]}), precision, **options)
    assert result["out"][0] == precision({})["out"]
    print(dscache.history()[-1].status)

step()
%s
step(num_proc=1)
step()
"""


@pytest.mark.loads_torch
@pytest.mark.slow
@pytest.mark.parametrize("setting", PRECISIONS)
def test_the_precision_of_torch_counts_and_travels_however_it_is_set(tmp_path, setting):
    pytest.importorskip("torch", "2.9")
    printed, _ = run(tmp_path, WITH_PRECISION % setting, env={"DSCACHE_START_METHOD": "spawn"})
    assert printed.split() == ["miss", "miss", "hit"]


@pytest.mark.loads_torch
def test_a_torch_step_runs_after_tf32_is_enabled(monkeypatch):
    torch = pytest.importorskip("torch", "2.9")
    statuses = []
    for precision in ("none", "tf32", "tf32"):
        monkeypatch.setattr(torch.backends, "fp32_precision", precision)
        assert cached_map(numbers(2), lambda row: {"out": torch.tensor(row["n"]).item()})["out"][:] == [0, 1]
        statuses.append(last().status)
    assert statuses == ["miss", "miss", "hit"]


@pytest.mark.loads_torch
@pytest.mark.thorough
def test_a_long_seed_of_torch_counts(tmp_path):
    pytest.importorskip("torch")
    script = """
    import datasets, dscache, torch
    for seed in (2**40, 2**41, 2**41):
        torch.manual_seed(seed)
        dscache.cached_map(datasets.Dataset.from_dict({"n": [1]}), lambda row: {"out": torch.rand(1).item()})
        print(dscache.history()[-1].status)
    """
    assert run(tmp_path, script, fresh=True)[0].split() == ["miss", "miss", "hit"]

"""Workers that really cannot see the cache or the input's files."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import disks
import numpy as np
import pytest
from datasets import Array2D, Dataset, DatasetDict, Features, Image, List, Value
from support import called, calls, last, numbers, on_disk, picture, switched, wait_for

from dscache import DscacheError, cached_filter, cached_map, from_generator
from dscache.execute import chunker
from dscache.execute.workers import cluster_worker, input_transfer

pytestmark = [
    pytest.mark.skipif(not disks.are_possible(), reason="needs mount namespaces"),
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
]


@pytest.fixture
def theirs(tmp_path_factory):
    """What workers find in the place of `tmp_path`."""
    return tmp_path_factory.mktemp("theirs")


@pytest.fixture
def hidden(tmp_path, cache, theirs, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path_factory.mktemp("spools")))
    return {tmp_path: theirs, cache: tmp_path_factory.mktemp("their-cache")}


class Pool(ProcessPoolExecutor):
    """It notes the size of each task, and `largest_result` has that of the results."""

    def __init__(self, folders, workers=2):
        super().__init__(workers, get_context("fork"), disks.use_own, (folders,))
        self.sent = []

    def submit(self, *call):
        self.sent.append(len(pickle.dumps(call)))
        return super().submit(_measured, *call)


def _measured(function, *arguments):
    result = function(*arguments)
    with open(os.environ["DSCACHE_DIR"] + ".sizes", "a") as log:
        log.write(f"{len(pickle.dumps(result))}\n")
    return result


def largest_result():
    return max(map(int, Path(os.environ["DSCACHE_DIR"] + ".sizes").read_text().split()))


@pytest.fixture
def pool(hidden):
    with Pool(hidden) as executor:
        yield executor
    assert [path for folder in (tempfile.tempdir, *list(hidden.values())[1:]) for path in Path(folder).iterdir()] == []


def describe(row, index):
    called()
    return {"said": f"{index}: {row['text']}"}


def describe_all(batch, indices):
    for _ in indices:
        called()
    return {"said": [f"{index}: {text}" for index, text in zip(indices, batch["text"])]}


@pytest.mark.parametrize(
    "options", [{}, {"batched": True, "batch_size": 7}, {"batched": True, "batch_size": 7, "per_row": True}]
)
def test_rows_go_out_chunks_come_back_and_the_kernel_then_hits(options, pool, tmp_path):
    data = DatasetDict(train=on_disk(numbers(60), tmp_path).shuffle(seed=0), test=on_disk(numbers(9, 100), tmp_path))
    function = describe_all if options else describe
    result = cached_map(data, function, with_indices=True, executor=pool, **options)
    for name, split in data.items():
        assert result[name]["said"][:] == [f"{index}: {text}" for index, text in enumerate(split["text"])]
    calls()
    cached_map(data["train"], function, with_indices=True, **options)
    assert calls() == 0


def test_only_missing_rows_are_sent_and_a_failure_names_its_true_row(pool):
    def invert(row):
        called()
        return {"inverse": 1 / (row["n"] - 31)}

    data = numbers(40)
    cached_map(data.select(range(0, 40, 2)), invert)
    with pytest.raises(ZeroDivisionError, match="row 31"):
        cached_map(data, invert, executor=pool)
    result = cached_map(data, invert, executor=pool, on_error="skip")
    assert result["inverse"][:] == [1 / (n - 31) for n in range(40) if n != 31]
    assert ([failure.row for failure in last().failures], calls()) == ([31], 41)


def test_filters_distinct_calls_formats_and_rare_types(pool):
    features = Features(
        n=Value("int64"), grid=Array2D((2, 2), "int32"), nested={"grids": List(Array2D((2, 2), "int32"))}
    )
    grids = np.arange(48).reshape(12, 2, 2).tolist()
    data = Dataset.from_dict(
        {"n": [0, 1, 2] * 4, "grid": grids, "nested": [{"grids": [grid]} for grid in grids]}, features=features
    ).shuffle(seed=0)
    kept = cached_filter(data.with_format("numpy"), lambda row: row["grid"].sum() > 100, executor=pool)
    assert kept.with_format(None)["grid"][:] == [grid for grid in data["grid"] if np.sum(grid) > 100]
    shared = cached_map(data, lambda row: {"m": called() or -row["n"]}, distinct=True, executor=pool)
    assert (shared["m"][:], calls()) == ([-n for n in data["n"]], 3)
    doubled = data.with_transform(lambda batch: {"n": [2 * n for n in batch["n"]]})
    result = cached_map(doubled, lambda row: {"m": row["n"]}, executor=pool)
    assert result.with_format(None)["m"][:] == [2 * n for n in data["n"]]


def photos(folder, count=6, side=16, kind="png"):
    paths = [picture(folder / f"{n}.{kind}", n, side) for n in range(count)]
    return Dataset.from_dict({"image": paths}).cast_column("image", Image())


def brightness(row):
    called()
    return {"out": int(np.asarray(row["image"]).sum())}


def file_name(row):
    called()
    return {"out": row["image"].filename}


def second_column(row):
    called()
    return {"out": row["image"]}


@pytest.mark.parametrize("function", [brightness, file_name, second_column])
@pytest.mark.parametrize("sees_cache", [False, True])
def test_media_files_travel_whatever_the_worker_has_at_their_paths(function, sees_cache, hidden, theirs, tmp_path):
    data = photos(tmp_path, kind="jpg")
    os.utime(picture(theirs / "3.jpg", 99), (0, 0))  # A new file whose path is returned would count as an output.
    with Pool({tmp_path: theirs} if sees_cache else hidden) as pool:
        result = cached_map(data, function, executor=pool)
    assert calls() == 6
    assert result["out"][:] == [function(row)["out"] for row in data]
    calls()
    picture(tmp_path / "2.jpg", 50)
    cached_map(data.shuffle(seed=0), function)
    assert calls() == 1


def test_a_media_file_that_is_missing_here_fails_its_row(pool, theirs, tmp_path):
    data = photos(tmp_path).with_format("numpy")
    shutil.move(tmp_path / "4.png", theirs)
    assert len(cached_map(data, brightness, executor=pool, on_error="skip")) == 5
    assert [failure.row for failure in last().failures] == [4]


def test_images_inside_lists_travel_too(pool, tmp_path):
    paths = [picture(tmp_path / f"{n}.png", n, side=8 + n) for n in range(3)]
    data = Dataset.from_dict({"pages": [paths[:2], [], paths[2:]]}, Features(pages=List(Image())))
    result = cached_map(data, lambda row: {"widths": [page.width for page in row["pages"]]}, executor=pool)
    assert result["widths"][:] == [[8, 9], [], [10]]


def weigh(row):
    called()
    return {"out": Path("weights.txt").read_text() + row["text"]}


@pytest.mark.parametrize("sees_cache", [False, True])
def test_another_version_of_a_side_file_gives_an_error_and_no_stale_row(sees_cache, hidden, theirs, tmp_path):
    (tmp_path / "weights.txt").write_text("new ")
    (theirs / "weights.txt").write_text("old ")
    with Pool({tmp_path: theirs} if sees_cache else hidden) as pool:
        with pytest.raises(DscacheError, match=r"weights\.txt, and a worker has another version"):
            cached_map(numbers(8), weigh, executor=pool)
        assert cached_map(numbers(2), weigh)["out"][:] == ["new row 0", "new row 1"]
        (theirs / "weights.txt").write_text("new ")
        assert cached_map(numbers(8), weigh, executor=pool)["out"][:] == [f"new row {n}" for n in range(8)]
    cached_map(numbers(8).shuffle(seed=0), weigh)
    assert last().rows_computed == 0


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_file_that_a_row_names_and_a_worker_lacks_is_not_blamed_on_the_row(on_error, pool, theirs, tmp_path):
    paths = [f"{n}.txt" for n in range(6)]
    for path in paths:
        (tmp_path / path).write_text(path)
        (theirs / path).write_text(path)
    (theirs / "4.txt").unlink()
    with pytest.raises(DscacheError, match=r"4\.txt, which a worker does not have"):
        data = Dataset.from_dict({"path": paths})
        cached_map(data, lambda row: {"text": Path(row["path"]).read_text()}, executor=pool, on_error=on_error)


def test_a_variable_that_differs_on_a_worker_gets_a_note(pool, monkeypatch):
    pool.submit(int).result()
    monkeypatch.setenv("SHADE", "dark")
    cached_map(numbers(2), lambda row: {"shade": os.environ.get("SHADE", "")}, executor=pool)
    assert any("SHADE, which differs on a worker" in note for note in last().notes)


def test_a_changed_state_sends_the_step_back_to_the_kernel(pool):
    seen = []

    def count(row):
        seen.append(row["n"])
        return {"count": len(seen)}

    assert cached_map(numbers(9), count, executor=pool)["count"][:] == list(range(1, 10))


def blobs(parts, rows):
    for part in parts:
        called()
        yield from ({"blob": bytes([part]) * 100_000} for _ in range(rows))


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(input_transfer, "PAYLOAD_BYTES", 1 << 18)
    monkeypatch.setattr(cluster_worker, "DELIVERY_BYTES", 1 << 18)
    monkeypatch.setattr(chunker, "CHUNK_BYTES", 1 << 18)


def test_a_large_part_of_a_generator_comes_back_in_pieces(small_pieces, pool):
    arguments = {"parts": [1, 2], "rows": 400}
    result = from_generator(blobs, gen_kwargs=arguments, executor=pool)
    assert (len(result), result[399]["blob"][0], result[400]["blob"][0], calls()) == (800, 1, 2, 2)
    assert largest_result() < 20e6
    from_generator(blobs, gen_kwargs={**arguments, "parts": [2, 1]})
    assert calls() == 0


def test_rows_and_their_files_go_out_in_small_parcels(small_pieces, pool, tmp_path):
    data = photos(tmp_path, 30, side=128).add_column("blob", [bytes(50_000)] * 30)
    assert cached_map(data, brightness, executor=pool)["out"][:] == [brightness(row)["out"] for row in data]
    assert max(pool.sent) < 1.2 * input_transfer.PAYLOAD_BYTES


def test_workers_that_see_everything_are_sent_no_rows(tmp_path):
    data = on_disk(Dataset.from_dict({"blob": [bytes(100_000)] * 20}), tmp_path)
    with Pool({}) as pool:
        assert cached_map(data, lambda row: {"size": len(row["blob"])}, executor=pool)["size"][:] == [100_000] * 20
    assert max(*pool.sent, largest_result()) < 50_000


class NewMachines(Executor):
    """Each task runs on a machine that is then thrown away."""

    def __init__(self, hidden, disks):
        self.hidden, self.disks, self._max_workers = hidden, disks, 1

    def submit(self, *call):
        with Pool({**self.hidden, tempfile.tempdir: self.disks.mktemp("machine")}, 1) as pool:
            return pool.submit(*call)


@pytest.mark.slow
def test_chunks_that_can_never_be_fetched_come_whole_in_the_end(small_pieces, hidden, tmp_path_factory, monkeypatch):
    monkeypatch.setattr("dscache.execute.workers.cluster.FETCH_TRIES", 1)
    executor = NewMachines(hidden, tmp_path_factory)
    assert len(from_generator(blobs, gen_kwargs={"parts": [1], "rows": 200}, executor=executor)) == 200


def test_a_chunk_that_was_damaged_on_its_way_is_refused(pool, monkeypatch):
    next_delivery = cluster_worker.Outbox.next_delivery

    def damaged(self, whole=False):
        piece = next_delivery(self, whole)
        return replace(piece, files=[(chunk, content[:-1] + b"?") for chunk, content in piece.files])

    monkeypatch.setattr(cluster_worker.Outbox, "next_delivery", damaged)
    with pytest.raises(DscacheError, match="does not match its checksum"):
        cached_map(numbers(3), describe, with_indices=True, executor=pool)
    cached_map(numbers(3), describe, with_indices=True)
    assert last().rows_reused == 0


@pytest.fixture
def dask(hidden, tmp_path_factory):
    """A client of a scheduler in this process, with two workers that each have a disk of their own."""
    distributed = pytest.importorskip("distributed")
    options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=options
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        flags = [cluster.scheduler_address, "--host=127.0.0.1", "--nthreads=1", "--no-nanny", "--no-dashboard"]
        flags += ["--dashboard-address=127.0.0.1:0"]
        workers = [
            subprocess.Popen(
                disks.command(
                    {**hidden, tempfile.tempdir: tmp_path_factory.mktemp("disk")},
                    "-m",
                    "distributed.cli.dask_worker",
                    *flags,
                ),
                env={**os.environ, "TMPDIR": tempfile.tempdir},
                stderr=subprocess.DEVNULL,
            )
            for _ in range(2)
        ]
        try:
            client.wait_for_workers(2, timeout=80)
            yield client, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


@pytest.mark.slow
def test_a_dask_cluster_that_sees_none_of_our_files_also_when_a_worker_is_killed(dask, theirs, tmp_path, cache):
    (client, workers), data = dask, photos(tmp_path, 40)
    data = on_disk(numbers(40), tmp_path).add_column("image", data.data["image"].combine_chunks(), feature=Image())
    assert client.submit(lambda: [os.listdir(tmp_path), os.listdir(cache)]).result() == [[], []]

    result = from_generator(blobs, gen_kwargs={"parts": [1, 2], "rows": 700}, executor=client)
    assert (len(result), result[699]["blob"][0], result[700]["blob"][0], calls()) == (1400, 1, 2, 2)

    def work(row):
        if row["n"] > 1 and switched("doomed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return brightness(row)

    client.run(lambda: setattr(sys, "_test_switch_doomed", True), workers=list(client.nthreads())[:1])
    assert cached_map(data, work, executor=client)["out"][:] == [brightness(row)["out"] for row in data]
    wait_for(lambda: {worker.poll() for worker in workers} == {None, -signal.SIGKILL})
    cached_map(data.shuffle(seed=0), work)
    assert last().rows_computed == 0

    (tmp_path / "weights.txt").write_text("new")
    (theirs / "weights.txt").write_text("old")
    with pytest.raises(DscacheError, match="another version"):
        cached_map(numbers(4), weigh, executor=client)
    shutil.rmtree(cache)


@pytest.mark.parametrize("form", ["arrow", "pandas"])
def test_media_under_a_table_format_need_no_file_on_the_worker(hidden, tmp_path, form):
    def keep(batch):
        called()
        return [True] * len(batch["image"])

    with Pool(hidden, 1) as pool:
        paths = [str(picture(tmp_path / f"{n}.png", n)) for n in range(3)]
        photos = Dataset.from_dict({"image": paths}).cast_column("image", Image()).with_format(form)
        assert len(cached_filter(photos, keep, batched=True, executor=pool)) == 3
    assert len(cached_filter(photos, keep, batched=True)) == 3
    assert calls() == 1

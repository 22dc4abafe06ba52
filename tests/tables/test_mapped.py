import shutil

import pytest
from datasets import Dataset, load_from_disk
from support import numbers

from dscache.tables import mapped
from dscache.tables.view import DatasetView


@pytest.mark.parametrize("has_proc", [True, False])
def test_a_stamp_stands_only_for_the_file_that_is_mapped(has_proc, tmp_path, monkeypatch):
    if not has_proc:
        monkeypatch.setattr(mapped, "MAPS", str(tmp_path / "absent"))
    numbers(5).save_to_disk(tmp_path / "data")
    old = load_from_disk(tmp_path / "data")
    assert DatasetView(old).identity == DatasetView(load_from_disk(tmp_path / "data")).identity
    assert (
        DatasetView(old).identity
        != DatasetView(old.select(range(1, 5))).identity
        != DatasetView(old.select(range(4))).identity
    )
    assert list(DatasetView(old).segments) == ["n", "text"]
    shutil.move(tmp_path / "data", tmp_path / "backup")
    numbers(5, start=5).save_to_disk(tmp_path / "data")
    assert DatasetView(old).identity != DatasetView(load_from_disk(tmp_path / "data")).identity
    assert not DatasetView(old).segments


def test_a_folder_that_was_swapped_for_an_older_one_lends_no_stamp_without_proc(tmp_path, monkeypatch):
    monkeypatch.setattr(mapped, "MAPS", str(tmp_path / "absent"))
    for name, value in (("next", -0.0), ("data", 0.0)):
        Dataset.from_dict({"x": [value, float("nan")]}).save_to_disk(tmp_path / name)
    old = load_from_disk(tmp_path / "data")
    assert DatasetView(load_from_disk(tmp_path / "data")).segments
    (tmp_path / "data").rename(tmp_path / "before")
    (tmp_path / "next").rename(tmp_path / "data")
    assert not DatasetView(old).segments

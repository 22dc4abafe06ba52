import shutil

import pytest
from datasets import load_from_disk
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

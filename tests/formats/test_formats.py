"""What each released format stored still opens whole. Never make a released format's folder again.

For a new format, run this file with the new folder as its argument.
"""

import os
import shutil
import sys
from pathlib import Path

import pytest
from datasets import ClassLabel, Dataset, DatasetDict, Features, Image, load_from_disk

import dscache
from dscache.cli import main
from dscache.store.cache import FORMAT

ROWS = {"n": [1, 2, 3, 3], "text": ["a", "é", None, None]}
MEDIA = {"image": [{"bytes": b"one", "path": "1.png"}, {"bytes": b"two", "path": "2.png"}], "label": [1, 0]}
FEATURES = Features(image=Image(decode=False), label=ClassLabel(names=["cat", "dog"]))


def mixed(row):
    return {"half": row["n"] / 2 if row["n"] % 2 else 1, "words": [row["text"]] if row["text"] else []}


def doubled(batch):
    return {"twice": batch["n"] * 2}


def is_odd(row):
    return row["n"] % 2 == 1


def counting(stops):
    for stop in stops:
        yield from ({"n": n} for n in range(stop))


def steps(order, **options):
    data = Dataset.from_dict(ROWS)
    return [
        dscache.cached_map(data.select(order), mixed, **options)[:],
        dscache.cached_map(data, doubled, batched=True, batch_size=2, remove_columns=["n", "text"], **options)[:],
        dscache.cached_filter(data.select(order), is_odd, **options)[:],
        dscache.from_generator(counting, gen_kwargs={"stops": [1, 2]}, **options)[:],
    ]


def save(path):
    return dscache.save_to_disk(DatasetDict(train=Dataset.from_dict(MEDIA, FEATURES)), path, num_shards=2)


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    return shutil.copytree(Path(__file__).with_name(str(request.param)), tmp_path / "stored")


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0]], ids=["whole result", "call by call"])
def test_a_cache_still_hits(stored, order):
    data = Dataset.from_dict(ROWS).select(order)
    assert steps(order, cache_dir=stored / "cache", mode="cached-only") == [
        data.map(mixed)[:],
        {"twice": [1, 2, 1, 2, 3, 3, 3, 3]},
        data.filter(is_odd)[:],
        {"n": [0, 0, 1]},
    ]


def test_a_cache_is_still_listed_explained_and_sound(stored, capsys):
    for command, sign in (("ls", "counting"), ("why mixed", "first run"), ("verify", "Checked 4 versions")):
        assert main([*command.split(), "--cache-dir", str(stored / "cache")]) == 0
        assert sign in capsys.readouterr().out


def test_a_saved_dataset_still_loads_hits_and_takes_more_rows(stored):
    loaded = load_from_disk(stored / "saved")["train"]
    assert (loaded[:], loaded.features) == (MEDIA, FEATURES)
    assert save(stored / "saved") and dscache.history()[-1].status == "hit"
    more = DatasetDict(train=loaded.select([0]))
    assert dscache.save_to_disk(more, stored / "saved", append=True)["train"]["label"][:] == [1, 0, 1]


if __name__ == "__main__":
    os.mkdir(folder := Path(sys.argv[1]))
    os.environ["DSCACHE_DIR"] = str(folder / "cache")
    steps([0, 1, 2, 3])
    save(folder / "saved")
    for passing in ("live", "locks"):
        shutil.rmtree(folder / "cache" / passing)

"""Which examples a diff picks, and how it shows them."""

import json
import re
import sys

import numpy as np
import pytest
from datasets import ClassLabel, Dataset, Image
from support import Peak, numbers

import dscache
from dscache import cached_map, cli
from dscache.diffs import thumbnails


def edit(data, before, after, **options):
    for function in (before, after):
        cached_map(data, function, name="step", desc="step", **options)
    return dscache.diff("step")


def judge(row, strict):
    return {"took": row["n"] + strict / 2, "label": "bad" if row["n"] >= 40 - 2 * strict else "good"}


def test_the_column_that_changed_least_comes_first_and_columns_can_be_chosen(capsys):
    for strict in (0, 1):
        cached_map(numbers(50), judge, fn_kwargs={"strict": strict})
    found = dscache.diff("judge", limit=4)
    assert list(found.columns.items()) == [("label", 2), ("took", 50)]
    assert [(it.column, it.row) for it in found.examples] == [("label", 38), ("label", 39), ("took", 0), ("took", 1)]
    assert found.moves == {"label": {("good", "bad"): 2}}
    assert "good → bad: 2" in str(found) and "good → bad: 2" in found._repr_html_()
    assert dscache.diff("judge", columns="label").rows_changed == 2
    capsys.readouterr()
    cli.main(["diff", "judge", "--columns", "label,text", "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert (shown["columns"], shown["moves"]) == (
        {"label": 2},
        {"label": [{"before": "good", "after": "bad", "rows": 2}]},
    )
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        dscache.diff("judge", columns=["lable"])


def test_class_labels_move_by_name_and_free_text_has_no_moves():
    features = {**numbers(1).features, "label": ClassLabel(names=["cat", "dog"])}
    before, after = lambda row: {"label": 0}, lambda row: {"label": row["n"] % 2, "text": row["text"] + "!"}
    assert edit(numbers(6), before, after, features=features).moves == {"label": {("cat", "dog"): 3}}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("yes", "yes\n"),
        ("yes", "yes "),
        ("a\nb", "a\r\nb"),
        ("a b", "a\xa0b"),
        ("ab", "a\u200bb"),
        ("", " "),
        (1, "1"),
        (None, "None"),
        (True, "True"),
        ([1], "[1]"),
    ],
)
def test_values_that_differ_look_different(before, after):
    page = edit(numbers(1), lambda row: {"out": before}, lambda row: {"out": after, **{}})._repr_html_()
    old, new = re.search("out before(.*)out after(.*)", re.sub("<[^>]*>", "", page), re.DOTALL).groups()
    assert old.split() != new.split() and not re.search("[\u200b\xa0]", new)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize(
    ("make", "shown"),
    [
        (lambda numbers: numbers.astype(np.float32), "1 of 2,000,000 numbers changed"),
        (lambda numbers: {"wave": numbers.astype(np.float32).reshape(2, -1)}, "out.wave: "),
        (lambda numbers: numbers, "[-0-]{+7+}"),
    ],
)
@pytest.mark.thorough
def test_one_long_value_is_shown_without_becoming_python_numbers(make, shown):
    def build(row, last):
        return {"out": make(np.append(np.zeros(1_999_999, np.int32), np.int32(last)))}

    for last in (0, 7):
        cached_map(numbers(1), build, fn_kwargs={"last": last})
    with Peak() as peak:
        found = dscache.diff("build")
        assert shown in str(found) and len(found._repr_html_()) < 10_000 and json.dumps(found.to_json())
    assert peak.bytes < 60e6
    assert found.examples[0].before != found.examples[0].after


@pytest.mark.parametrize("mode", ["RGB", "I;16", "P", "1"])
def test_an_image_of_very_many_pixels_is_only_described(mode, tmp_path, monkeypatch):
    from PIL import Image as Picture

    for side in (700, 900):
        Picture.new(mode, (side, side)).save(tmp_path / f"{side}.png")
    monkeypatch.setattr(thumbnails, "MOST_PIXELS", 800 * 800)
    data = Dataset.from_dict({"image": [str(path) for path in tmp_path.glob("*.png")]})
    page = dscache.preview(data.cast_column("image", Image(decode=False)), lambda row: {"n": len(row["image"])})
    assert page._repr_html_().count("<img") == 1 and "900 x 900" in page._repr_html_()

"""Which columns a block of calls may hold whole."""

import numpy as np
import pytest
from datasets import Dataset

from dscache import cached_map, options
from dscache.execute.call import known_input_columns
from dscache.step import MapStep
from dscache.step.sources.dataset import DatasetSource
from dscache.tables.view import DatasetView

DATA = Dataset.from_dict({"n": [1, 2, 3], "text": ["a", "b", "c"]})


@pytest.mark.parametrize(
    ("function", "given", "kind", "expected"),
    [
        (lambda row: {"x": row["n"]}, {}, None, ("n",)),
        (lambda row: {"x": row["n"]}, {}, "numpy", ("n",)),
        (lambda row: {"x": row["n"]}, {}, "arrow", None),
        (lambda row: {"x": row["n"] or row["text"]}, {}, None, None),
        (lambda row: {**row}, {}, None, None),
        (lambda text: {"x": text["n"]}, {"input_columns": "text"}, None, ("text",)),
    ],
)
def test_columns_are_foreseen_only_where_no_other_can_be_read(function, given, kind, expected):
    source = DatasetSource([DatasetView(DATA.with_format(kind))])
    assert known_input_columns(MapStep(function, options.parse(given, options.MAP, "cached_map"), source)) == expected


def test_a_column_that_was_not_weighed_is_never_held_whole():
    (block,) = DatasetSource([DatasetView(DATA)]).blocks(np.array([[0, 1], [1, 2]]), batched=False, names=["n"])
    assert set(block.heavy) == {"text"}
    assert block.arrow("text", 1).to_pylist() == ["b"]


def test_a_foreseen_column_that_is_missing_gives_the_usual_error():
    with pytest.raises(KeyError, match="txet"):
        cached_map(DATA, lambda row: {"x": row["txet"]})

"""The frames of pandas and polars."""

from __future__ import annotations

import sys
from typing import Any

from dscache.keys.adapters.registry import adapts, made_of, register
from dscache.keys.breakdown import Breakdown

register(
    {
        "pandas.Series": lambda series: made_of(
            "series", series.name, series.index, _pandas_values(series), series.attrs
        ),
        "polars.DataFrame": lambda frame: made_of("polars", frame.to_arrow()),
        "polars.Series": lambda series: made_of("polars", series.name, series.to_arrow()),
    }
)


@adapts("pandas.DataFrame")
def _frame(frame: Any) -> Breakdown:
    return made_of(
        "frame", frame.columns, frame.index, frame.attrs, *(_pandas_values(column) for _, column in frame.items())
    )


@adapts("pandas.Index")
def _index(index: Any) -> Breakdown:
    values = index._range if type(index).__name__ == "RangeIndex" else _pandas_values(index)
    return made_of("index", list(index.names), values, str(getattr(index, "freq", None)))


def _pandas_values(column: Any) -> Any:
    if isinstance(column.dtype, sys.modules["numpy"].dtype):
        return column.to_numpy()
    return str(column.dtype), getattr(column.array, "_pa_array", column.array)


@adapts("polars.LazyFrame")
def _query(query: Any) -> Breakdown:
    if "SCAN [" in query.explain(optimized=False):
        raise TypeError("it reads files unseen, so collect it first, or scan them inside the function")
    return made_of("query", type(query), query.__getstate__())

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from dscache.tables import arrays, digests
from dscache.tables.column import Column

LEAVES = [
    (pa.int8(), st.integers(0, 1)),
    (pa.float64(), st.sampled_from([0.0, 1.5])),
    (pa.bool_(), st.booleans()),
    (pa.string(), st.text("a\0", max_size=2)),
    (pa.large_binary(), st.binary(max_size=1)),
    (pa.decimal128(5, 0), st.integers(0, 1)),
    (pa.dictionary(pa.int8(), pa.string()), st.sampled_from("ab")),
    (pa.map_(pa.string(), pa.int8()), st.sampled_from([[], [("a", 1)]])),
    (pa.null(), st.none()),
]


def nested(inner):
    return st.one_of(
        inner.map(lambda one: (pa.list_(one[0]), st.lists(st.none() | one[1], max_size=2))),
        inner.map(lambda one: (pa.list_(one[0], 2), st.lists(st.none() | one[1], min_size=2, max_size=2))),
        inner.map(
            lambda one: (
                pa.struct({"p": one[0], "q": one[0]}),
                st.fixed_dictionaries({"p": st.none() | one[1], "q": one[1]}),
            )
        ),
    )


COLUMNS = st.recursive(st.sampled_from(LEAVES), nested, max_leaves=3).flatmap(
    lambda one: st.lists(st.none() | one[1], min_size=1, max_size=8).map(lambda values: pa.array(values, one[0]))
)


@given(COLUMNS)
def test_rows_have_equal_digests_exactly_when_they_are_equal_however_they_are_stored(column):
    values, together = column.to_pylist(), digests.row_digests(column).T.tolist()
    for row, value in enumerate(values):
        assert digests.row_digests(pa.array([value], column.type)).T.tolist() == [together[row]]
        assert digests.row_digests(column[row:]).T.tolist()[0] == together[row]
        assert [digest == together[row] for digest in together] == [other == value for other in values]


@given(COLUMNS)
def test_spans_have_equal_digests_exactly_when_they_are_equal(column):
    def of_spans(array, bounds):
        state = digests.seeded("0" * 32, len(bounds) - 1)
        digests.absorb_array(state, array, np.array(bounds))
        return state.T.tolist()

    values, bounds = column.to_pylist(), range(0, len(column) + 1, 2)
    spans, together = [values[start : start + 2] for start in bounds[:-1]], of_spans(column, bounds)
    for span, digest in zip(spans, together):
        assert of_spans(pa.array(span, column.type), [0, 2]) == [digest]
        assert [other == digest for other in together] == [other == span for other in spans]


@given(COLUMNS, st.data())
def test_a_column_gives_any_rows_of_any_chunks(column, data):
    cut = data.draw(st.integers(0, len(column)))
    rows = np.array(data.draw(st.lists(st.integers(0, len(column) - 1), max_size=9)), np.int64)
    chunked = Column.of([column[:cut], column[cut:]], column.type)
    assert chunked.take(rows).to_pylist() == [column[row].as_py() for row in rows]
    assert chunked.measure(rows).tolist() == arrays.sizes(column)[rows].tolist()


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_the_nth_equal_digest_matches_the_nth_stored_one(wanted, stored):
    places = {value: [place for place, other in enumerate(stored) if other == value] for value in wanted}
    expected = [places[value].pop(0) if places[value] else -1 for value in wanted]
    ours, theirs = (digests.row_digests(pa.array(side, pa.int64())) for side in (wanted, stored))
    assert digests.match(ours, theirs).tolist() == expected
    firsts = [stored.index(value) if value in stored else -1 for value in wanted]
    assert digests.match(ours, theirs, share=True).tolist() == firsts


@given(st.lists(st.integers(0, 20)), st.integers(1, 15))
def test_cuts_cover_everything_and_only_a_single_item_is_over_the_limit(weights, limit):
    runs = [weights[cut] for cut in arrays.cuts(np.array(weights, np.int64), limit)]
    assert [weight for run in runs for weight in run] == weights
    assert all(sum(run) <= limit or len(run) == 1 for run in runs)


def test_a_rows_digest_is_the_same_among_short_and_among_long_values():
    short = ["first", "", None, "last"]
    among_long = digests.row_digests(pa.array([*short, "x" * 10 * digests.SHORT_SPAN_BYTES]))
    assert digests.row_digests(pa.array(short)).tolist() == among_long[:, :-1].tolist()

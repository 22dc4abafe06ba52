import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dscache.tables import arrays, column, sections
from dscache.tables.column import Column

NUMBERS = st.integers(0, 99)
KINDS = [
    (pa.int8(), NUMBERS),
    (pa.timestamp("s"), NUMBERS),
    (pa.string(), st.text(max_size=4)),
    (pa.large_binary(), st.binary(max_size=4)),
    (pa.list_(pa.float32()), st.lists(NUMBERS, max_size=3)),
    (pa.large_list(pa.int16()), st.lists(NUMBERS, max_size=3)),
    (pa.list_(pa.int64()), st.lists(st.none() | NUMBERS, max_size=3)),
    (pa.struct({"a": pa.bool_()}), st.fixed_dictionaries({"a": st.none() | st.booleans()})),
]
ARRAYS = st.one_of(
    st.lists(st.none() | values, min_size=10, max_size=24).map(lambda found, kind=kind: pa.array(found, kind))
    for kind, values in KINDS
)


def read_back(array, batch_rows):
    """Chunks that are slices of one buffer, as those of a memory-mapped file are."""
    sink, table = pa.BufferOutputStream(), pa.table({"": array})
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table, batch_rows)
    return pa.ipc.open_stream(sink.getvalue()).read_all()[0]


@given(ARRAYS, st.integers(2, 3), st.lists(st.integers(0, 17), min_size=1, max_size=12))
def test_scattered_rows_of_files_are_those_that_arrow_takes(array, batch_rows, rows):
    chunks = [*read_back(array, batch_rows)[1:].chunks, *read_back(array, 2).chunks]
    whole, found = pa.concat_arrays(chunks), Column.of(chunks, array.type)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column, "FEWEST_SCATTERED", 1)
        taken, sizes = found.take(np.array(rows)), found.measure(np.array(rows))
    taken.validate(full=True)
    assert taken.equals(whole.take(rows)) and sizes.tolist() == arrays.sizes(whole)[rows].tolist()
    if array.type not in (KINDS[-2][0], KINDS[-1][0]):
        assert found._scattered


@settings(max_examples=50)
@given(ARRAYS, st.integers(1, 9), st.data())
def test_the_digest_of_a_section_follows_its_values_and_not_its_chunks(array, batch_rows, data):
    other = array.take(data.draw(st.permutations(range(len(array)))))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "SMALL_BYTES", 1)
        digest = sections._digest(read_back(array, batch_rows).chunks)
    assert digest == sections._digest([array])
    assert (digest == sections._digest([other])) == other.equals(array)

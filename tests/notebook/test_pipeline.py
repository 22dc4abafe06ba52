"""Which step read from which, and where their boxes go."""

import pytest
from datasets import DatasetDict, concatenate_datasets, load_from_disk
from hypothesis import given
from hypothesis import strategies as st
from support import numbers, on_disk, picture

from dscache import cached_filter, cached_map, from_folder, from_generator, progress, save_to_disk
from dscache.notebook.panel.diagram import ACROSS, DOWN, extent, place
from dscache.notebook.pipeline import Pipeline


@pytest.fixture(autouse=True)
def no_earlier_runs(monkeypatch):
    monkeypatch.setattr(progress, "runs", [])


def add(data, column, value=1, name=None):
    def add_column(row):
        return {column: value}

    return cached_map(data, add_column, name=name or column)


def odd(data):
    return cached_filter(data, lambda row: row["n"] % 2, name="odd")


def edges():
    pipeline = Pipeline().catch_up()
    names = pipeline.names()
    return {names[step]: sorted(names[parent] for parent in node.parents) for step, node in pipeline.nodes.items()}


BETWEEN = {
    "nothing": lambda data: data,
    "shuffle": lambda data: data.shuffle(seed=0),
    "select": lambda data: data.select(range(1, 3)),
    "split": lambda data: data.train_test_split(0.5, seed=0),
    "columns": lambda data: data.rename_column("text", "words").with_format("numpy"),
}


@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_steps_are_linked_through_stock_steps(between, tmp_path):
    for raw in (numbers(8), on_disk(numbers(8), tmp_path)):
        first = add(raw, "a")
        add(between(odd(first)), "b")
        add(between(first), "c")
        add(between(raw), "d")
        assert edges() == {"a": [], "odd": ["a"], "b": ["odd"], "c": ["a"], "d": []}


@pytest.mark.parametrize("is_on_disk", [False, True])
def test_steps_are_linked_through_a_stock_map(is_on_disk, tmp_path):
    data = on_disk(numbers(3), tmp_path) if is_on_disk else numbers(3)
    add(add(data, "a").map(lambda row: {"stock": 1}), "b")
    assert edges() == {"a": [], "b": ["a"]}


def test_a_step_can_read_from_several():
    one, other = add(numbers(2), "x", name="one"), add(numbers(3), "x", 2, name="other")
    add(DatasetDict(train=one, test=other), "splits")
    add(concatenate_datasets([one, other]), "joined")
    assert edges() == {"one": [], "other": [], "splits": ["one", "other"], "joined": ["one", "other"]}


def test_a_save_links_what_it_saved_to_what_loads_it(tmp_path):
    save_to_disk(add(numbers(2), "a"), tmp_path / "saved")
    add(load_from_disk(tmp_path / "saved"), "b")
    assert edges() == {"a": [], "saved": ["a"], "b": ["saved"]}


def test_a_folder_and_a_generator_start_pipelines(tmp_path):
    picture(tmp_path / "1.png")
    add(from_folder(tmp_path), "a")
    add(from_generator(lambda: iter([{"n": 1}]), name="made").shuffle(seed=0), "b")
    assert edges() == {tmp_path.name: [], "a": [tmp_path.name], "made": [], "b": ["made"]}


def test_a_cell_that_runs_on_its_own_result_makes_no_circle():
    data = numbers(2)
    for _ in range(3):
        data = add(add(data, "a"), "b")
    assert edges() == {"a": [], "b": ["a"]}


def test_steps_fall_behind_when_their_input_is_made_anew():
    def behind():
        pipeline = Pipeline().catch_up()
        return sorted(pipeline.names()[step] for step in pipeline.behind())

    add(add(add(numbers(2), "a"), "b"), "c")
    add(numbers(2), "a")
    assert behind() == []
    edited = add(numbers(2), "a", value=2)
    assert behind() == ["b", "c"]
    add(edited, "b")
    assert behind() == ["c"]


@given(st.lists(st.sets(st.integers(0, 11), max_size=3), min_size=1, max_size=12))
def test_each_box_has_a_cell_of_its_own_after_its_parents(choices):
    parents = {str(box): [str(parent) for parent in chosen if parent < box] for box, chosen in enumerate(choices)}
    for direction in (ACROSS, DOWN):
        places = place(parents, direction)
        columns, rows = extent(places, direction)
        cells = {direction.point(spot.depth, spot.lane) for spot in places.values()}
        assert len(cells) == len(parents)
        assert all(column < columns and row < rows for column, row in cells)
        assert all(places[parent].depth < places[box].depth for box in parents for parent in parents[box])

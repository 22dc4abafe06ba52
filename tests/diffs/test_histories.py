"""Seeded histories of one step. After every event, its diff must equal the one worked out from the last two results."""

import random
from pathlib import Path

import pytest
from datasets import Dataset
from support import switched

import dscache
from dscache import cli
from dscache.diffs import inputs

EVENTS = 10
OPTIONS = [{}, {"batched": True, "batch_size": 4, "per_row": True}, {"distinct": True}]


def grade(text, setting):
    """Its outputs for one text. `setting["harmless"]` changes the key, and nothing else."""
    number = sum(text.encode()) + 0 * setting["harmless"]
    if setting["bad"] and number % setting["bad"] == 0:
        raise ValueError("a bad row")
    ending = Path("prompt.txt").read_text() if number % 2 else ""
    return {"label": ["good", "bad"][number % setting["modulus"] == 0], "answer": text + ending}


def by_row(row, setting):
    if switched("stop") and row["text"] == switched("stop"):
        raise KeyboardInterrupt
    Path("prompt.txt").read_text()
    return grade(row["text"], setting)


def by_batch(batch, setting):
    rows = [by_row({"text": text}, setting) for text in batch["text"]]
    return {name: [row[name] for row in rows] for name in ("label", "answer")}


class Project:
    """Someone at work on one step, who keeps its last two results to compare them by hand."""

    def __init__(self, seed, monkeypatch):
        self.random, self.monkeypatch, self.options = random.Random(seed), monkeypatch, OPTIONS[seed % len(OPTIONS)]
        self.function = by_batch if self.options.get("batched") else by_row
        self.setting, self.prompt = {"modulus": 2, "bad": 0, "harmless": 0}, "."
        self.rows = {number: f"text {number}" for number in range(12)}
        self.count, self.states, self.results, self.accepted = 100, [], [], set()

    def arguments(self, **more):
        Path("prompt.txt").write_text(self.prompt)
        self.data = Dataset.from_dict({"id": list(self.rows), "text": list(self.rows.values())})
        options = {"name": "graded", "fn_kwargs": {"setting": self.setting}, "on_error": "skip", **self.options}
        return self.data, self.function, {**options, **more}

    def run(self, **more):
        data, function, options = self.arguments(**more)
        outputs = {row.pop("id"): row for row in dscache.cached_map(data, function, **options)}
        state = dict(self.setting), self.prompt, list(self.rows.items())
        if not self.states or self.states[-1] != state:
            self.states.append(state)
            self.results.append({number: outputs.get(number) for number in self.rows})

    def fresh(self):
        self.count += 1
        return self.count

    def edit_the_code(self):
        self.setting = {**self.setting, "modulus": self.random.randint(2, 5), "bad": self.random.choice([0, 0, 5, 7])}

    def edit_the_file(self):
        self.prompt = "!" * self.random.randint(1, 4)

    def edit_upstream(self):
        for number in self.random.sample(list(self.rows), 3):
            self.rows[number] = f"edited {self.fresh()}"

    def append(self):
        self.rows |= {(number := self.fresh()): f"new {number}" for _ in range(2)}

    def shuffle(self):
        self.rows = dict(self.random.sample(list(self.rows.items()), len(self.rows)))

    def drop_a_row(self):
        del self.rows[self.random.choice(list(self.rows))]

    def undo(self):
        setting, self.prompt, rows = self.states[-2:][0]
        self.setting, self.rows = dict(setting), dict(rows)

    def accept(self):
        self.setting = {**self.setting, "bad": 0}  # Or the token would be that of a version with more rows.
        self.run()
        self.setting = {**self.setting, "harmless": self.fresh()}
        data, function, options = self.arguments()
        self.run(accept=dscache.explain(data, function, **options).accept_token)
        self.accepted.add(self.setting["harmless"])

    def preview(self):
        data, function, options = self.arguments()
        dscache.preview(data, function, rows=4, **options)

    def interrupt(self):
        self.monkeypatch.setattr("sys._test_switch_stop", list(self.rows.values())[-3], raising=False)
        try:
            self.run()
        except KeyboardInterrupt:
            pass
        finally:
            self.monkeypatch.setattr("sys._test_switch_stop", False)

    def clean_up(self):
        cli.main(["gc"])

    def check(self):
        if len(self.results) < 2:
            return
        (old, new), found = self.results[-2:], dscache.diff("graded", limit=1000)
        shared = [number for number in new if number in old and (old[number] or new[number])]
        expected = {
            (list(new).index(number), name, *(row[name] if row else "(failed)" for row in (old[number], new[number])))
            for number in shared
            for name in ("label", "answer")
            if not (old[number] and new[number]) or old[number][name] != new[number][name]
        }
        assert {(it.row, it.column, str(it.before), str(it.after)) for it in found.examples} == expected
        assert found.rows_changed == len({row for row, *_ in expected})
        assert found.rows_compared + found.rows_accepted == len(shared)
        assert not found.rows_accepted or self.accepted & {setting["harmless"] for setting, *_ in self.states[-2:]}
        assert found.rows_added == sum(bool(new[number]) for number in new.keys() - old.keys())
        assert found.rows_removed == sum(bool(old[number]) for number in old.keys() - new.keys())


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(seed, marks=[pytest.mark.slow, pytest.mark.once]) for seed in range(2, 30))]
)
def test_each_diff_equals_the_one_worked_out_from_the_last_two_results(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    project = Project(seed, monkeypatch)
    chance, same_rows = project.random, [project.edit_the_code, project.edit_the_file, project.undo]
    project.run()
    for _ in range(EVENTS):
        other_rows = [project.edit_upstream, project.append, project.shuffle, project.drop_a_row]
        edits = [chance.choice([*same_rows, *other_rows, project.accept])]
        edits += chance.sample(same_rows[:2], chance.randint(0, 1))
        between = chance.sample([project.preview, project.interrupt, project.clean_up], chance.randint(0, 2))
        for event in [*edits, *between, project.run, *chance.sample([project.run], chance.randint(0, 1))]:
            print(event.__name__)
            event()
            if chance.random() < 0.5:  # As in a terminal, which has no input at hand.
                inputs._references.clear()
                inputs._copies.clear()
            project.check()

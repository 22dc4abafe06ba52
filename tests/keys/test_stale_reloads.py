"""What autoreload leaves behind gets a key of its own, and a warning."""

import os

import pytest

START = """%load_ext autoreload
%autoreload 2
%load_ext dscache
import dscache, prep
from datasets import Dataset
def seen(function):
    out = dscache.cached_map(Dataset.from_dict({"n": [1]}), function)[0]["out"]
    report = dscache.history()[-1]
    assert out == function({"n": 1})["out"], report
    return out, "reloaded" in " ".join(report.notes)
"""
PREP = """
import dataclasses, enum, functools
class Case(enum.Enum):
    UPPER = 1
    MORE{0} = 2
def tagged(version):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(row):
            return dict(out=version)
        return wrapper
    return decorate
@tagged({0})
def clean(row):
    pass
@dataclasses.dataclass
class Plan:
    sizes: list = dataclasses.field(default_factory={1})
"""


@pytest.mark.once
@pytest.mark.parametrize(
    ("taken", "step", "values"),
    [
        ("chosen = prep.Case.UPPER", "lambda row: dict(out=chosen == prep.Case.UPPER)", (True, False, True)),
        ("clean = prep.clean", "clean", (1, 1, 2)),
        ("Plan = prep.Plan", "lambda row: dict(out=str(Plan().sizes))", ("[]", "[]", "()")),
    ],
)
@pytest.mark.thorough
def test_a_stale_object_is_warned_of_and_never_passes_for_the_new_code(kernel, tmp_path, taken, step, values):
    before, left, after = values
    (path := tmp_path / "prep.py").write_text(PREP.format(1, "list"))
    kernel.run(START)
    kernel.run(f"{taken}\nassert seen({step}) == ({before!r}, False)")
    path.write_text(PREP.format(2, "tuple"))
    os.utime(path, (path.stat().st_mtime + 5,) * 2)
    kernel.run(f"assert (found := seen({step})) == ({left!r}, True), found")
    kernel.run(f"{taken}\nassert seen({step}) == ({after!r}, False)")

import functools
import multiprocessing
import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.feather
import pyarrow.fs
import pyarrow.json
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from support import last, numbers

from dscache import cached_map
from dscache.observe import native, wrappers
from dscache.observe.hooks import observe, watching
from dscache.observe.reads import holds

IN_SOME_VERSIONS = {"open_json", "CascadeClassifier", "CascadeClassifier.load", "info"}
LOCAL = pa.fs.LocalFileSystem()


def write_tables(number, folder="my data"):
    table = pa.table({"a": [number]})
    os.makedirs(f"{folder}/parts", exist_ok=True)
    for path in (f"{folder}/a.parquet", f"{folder}/parts/a.parquet"):
        pq.write_table(table, path)
    pa.csv.write_csv(table, f"{folder}/a.csv")
    pa.feather.write_feather(table, f"{folder}/a.arrow")
    pa.orc.write_table(table, f"{folder}/a.orc")
    Path(folder, "a.json").write_text(f'{{"a": {number}}}')


def notices_the_edit(read, edit):
    with observe() as reads:
        read()
    assert all(map(holds, reads))
    edit()
    return not all(map(holds, reads))


PYARROW = """
pa.memory_map("my data/a.csv")
pa.input_stream("my data/a.csv")
pa.OSFile("my data/a.csv")
pa.CompressedInputStream("my data/a.csv", "gzip")
pa.csv.read_csv(input_file="my data/a.csv")
pa.csv.open_csv(Path("my data/a.csv"))
pa.csv.read_csv("~/a.csv")
pa.json.read_json("my data/a.json")
pa.feather.read_table("my data/a.arrow")
pa.feather.FeatherDataset(["my data/a.arrow"]).read_table()
pa.ipc.open_file("my data/a.arrow")
pa.orc.read_table("my data/a.orc")
pq.read_table("my data/parts")
pq.read_table("~/a.parquet")
pq.read_table(Path("my data/a.parquet").absolute().as_uri())
pq.read_table("a.parquet", filesystem=pa.fs.SubTreeFileSystem(os.path.abspath("my data"), LOCAL))
pq.read_metadata("my data/a.parquet")
pq.read_schema("my data/a.parquet")
pa.dataset.dataset(["my data/a.parquet"])
pa.dataset.FileSystemDataset.from_paths(["my data/a.csv"], pa.schema([]), pa.dataset.CsvFileFormat(), LOCAL)
pa.dataset.ParquetFileFormat().make_fragment("my data/a.parquet", LOCAL)
LOCAL.open_input_file("my data/a.csv")
LOCAL.open_input_stream("my data/a.csv")
LOCAL.get_file_info("my data/a.csv")
LOCAL.get_file_info(pa.fs.FileSelector("my data"))
pa.fs.SubTreeFileSystem(os.path.abspath("my data"), LOCAL).open_input_file("a.csv")
"""
POLARS = """
pl.read_csv("my data/*.csv")
pl.read_parquet("my data/**/*.parquet")
pl.read_parquet("~/parts/*.parquet")
pl.scan_parquet(source="my data/parts")
pl.scan_parquet(f"file://{os.getcwd()}/my data/a.parquet")
pl.scan_ndjson(["my data/a.json"])
pl.read_ipc_schema("my data/a.arrow")
"""


@pytest.mark.loads_torch
@pytest.mark.parametrize("call", (PYARROW.strip() + POLARS).splitlines())
def test_a_path_counts_as_its_reader_understands_it(code, monkeypatch, call):
    libraries = {"pl": pytest.importorskip("polars")} if call.startswith("pl.") else {}
    monkeypatch.setenv("HOME", os.path.abspath("my data"))
    write_tables(1)
    assert notices_the_edit(lambda: eval(call, globals(), libraries), lambda: write_tables(22))


@pytest.mark.loads_torch
def test_a_glob_counts_by_the_files_that_it_matches(code, follows):
    polars = pytest.importorskip("polars")
    code.write("parts/a.csv", "n\n1")
    follows(
        lambda: polars.read_csv("parts/*.csv")["n"].to_list(),
        lambda: code.write("parts/b.csv", "n\n2"),
        harmless=lambda: code.write("parts/notes.md", ""),
    )


def write_vocabulary(word):
    from tokenizers import Tokenizer, models

    Path("vocab.json").write_text(f'{{"a": 0, "b": 1, "ab": 2, "ba": 3, "{word}": 4}}')
    Path("vocab.txt").write_text(f"[UNK]\n[SEP]\n[CLS]\n{word}\n")
    Tokenizer(models.WordLevel({word: 0}, unk_token=word)).save("tokenizer.json")


TOKENIZERS = """
tokenizers.Tokenizer.from_file("tokenizer.json")
tokenizers.models.BPE.from_file("vocab.json", "merges.txt")
tokenizers.models.BPE.read_file(vocab="vocab.json", merges="merges.txt")
tokenizers.models.WordLevel.from_file("vocab.json", unk_token="a")
tokenizers.models.WordPiece.from_file("vocab.txt")
tokenizers.BertWordPieceTokenizer("vocab.txt")
tokenizers.ByteLevelBPETokenizer("vocab.json", "merges.txt")
"""


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("call", TOKENIZERS.strip().splitlines())
def test_the_files_of_a_tokenizer_count(code, call):
    libraries = {"tokenizers": pytest.importorskip("tokenizers")}
    write_vocabulary("owl")
    code.write("merges.txt", "a b\n")
    assert notices_the_edit(lambda: eval(call, {}, libraries), lambda: write_vocabulary("swan"))
    if "merges" in call:
        assert notices_the_edit(lambda: eval(call, {}, libraries), lambda: code.write("merges.txt", "b a\n"))


def test_a_native_reader_that_is_imported_inside_the_function_is_seen(code, follows):
    def read():
        from pyarrow.orc import ORCFile

        return ORCFile("my data/a.orc").read().to_pylist()

    write_tables(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(sys.modules, "pyarrow.orc")
        patch.setattr(pa, "orc", pa.orc)
        follows(read, lambda: write_tables(2))


class Loader:
    shared = staticmethod(pa.csv.read_csv)

    def __init__(self):
        self.read = pa.csv.read_csv


def by_default(path, read=pa.csv.read_csv):
    return read(path)


@pytest.mark.parametrize(
    ("holder", "use"),
    [
        (pa.csv.read_csv, lambda it: it),
        ({"csv": pa.csv.read_csv}, lambda it: it["csv"]),
        ([("csv", pa.csv.read_csv)], lambda it: it[0][1]),
        (functools.partial(pa.csv.read_csv, read_options=None), lambda it: it),
        (Loader(), lambda it: it.read),
        (Loader, lambda it: it.shared),
        (by_default, lambda it: it),
    ],
)
def test_a_reader_that_the_user_holds_is_seen_and_given_back(code, holder, use):
    def read():
        return use(holder)("my data/a.csv")

    write_tables(1)
    with watching(read):
        assert notices_the_edit(read, lambda: write_tables(2))
    with observe() as reads:
        read()
    assert "file" not in [read.kind for read in reads]


@pytest.mark.forks
@pytest.mark.parametrize("method", [None, "fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_a_step_follows_a_reader_in_a_table_of_readers_also_in_workers(code, monkeypatch, method):
    def step():
        rows = cached_map(numbers(2), module.read, num_proc=1 if method else None)
        return rows["a"][0], last().status, last().notes

    if method and method not in multiprocessing.get_all_start_methods():
        pytest.skip(f"this system cannot {method}")
    monkeypatch.setenv("DSCACHE_START_METHOD", method or "spawn")
    module = code.load("""
        from pyarrow.csv import read_csv
        READERS = {"csv": read_csv}
        def read(row, kind="csv"):
            return READERS[kind]("my data/a.csv").to_pylist()[0]
    """)
    write_tables(1)
    assert [step(), step()] == [(1, "miss", ()), (1, "hit", ())]
    write_tables(2)
    assert step() == (2, "miss", ())
    assert module.READERS["csv"] is module.read_csv is pa.csv.read_csv


@pytest.fixture
def library(monkeypatch):
    """A compiled library that dscache has never heard of."""
    module = ModuleType("shapes")
    module.__file__ = os.path.join(os.path.dirname(pa.__path__[0]), f"shapes{EXTENSION_SUFFIXES[0]}")
    module.read_mesh = functools.partial(pa.lib.memory_map)
    module.measure = zlib.crc32
    monkeypatch.setitem(sys.modules, "shapes", module)
    return module


def test_a_function_of_another_compiled_library_counts_if_it_is_named_like_a_reader(code, library):
    def read():
        assert library.measure is zlib.crc32
        import shapes

        return shapes.read_mesh("a.mesh").read()

    code.write("a.mesh", "one")
    with watching(read):
        assert notices_the_edit(read, lambda: code.write("a.mesh", "two"))


def test_a_known_library_that_gains_its_reader_between_two_steps_is_watched(code, library, monkeypatch):
    monkeypatch.setitem(sys.modules, "fasttext", library)
    with watching():
        assert not hasattr(library, "load_model")
    library.load_model = library.read_mesh
    code.write("a.bin", "one")
    assert notices_the_edit(lambda: library.load_model("a.bin"), lambda: code.write("a.bin", "two"))


def test_a_stub_in_place_of_a_known_library_does_no_harm(monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", SimpleNamespace(imread=len))
    assert cached_map(numbers(2), lambda row: {"x": row["n"]})["x"][:] == [0, 1]


def test_a_file_behind_a_librarys_warm_cache_counts(code, library):
    library.lexicon = functools.cache(lambda path: Path(path).read_text())
    code.write("a.txt", "one")
    module = code.load("import shapes\ndef read():\n    return shapes.lexicon('a.txt')")
    module.read()
    with watching(module.read):
        assert notices_the_edit(module.read, lambda: code.write("a.txt", "two"))


def test_a_table_that_is_written_and_read_back_is_scratch(code):
    def convert(row):
        pa.csv.write_csv(pa.table({"n": [row["n"]]}), "step.csv")
        return pa.csv.read_csv("step.csv").to_pylist()[0]

    cached_map(numbers(3), convert)
    cached_map(numbers(3), convert)
    assert last().status == "hit"


@pytest.mark.loads_torch
@pytest.mark.slow
@pytest.mark.parametrize("name", native.READERS)
def test_every_listed_reader_is_one_that_its_library_has(name):
    module = pytest.importorskip(name)
    entries = [entry.lstrip(">") for entry in native.READERS[name].split() if "*" not in entry]
    with observe():
        for entry in set(entries) - IN_SOME_VERSIONS:
            found = functools.reduce(getattr, entry.split("."), module)
            parts = found, found.__init__, getattr(found, "__func__", None)
            assert any(wrappers.original(part) is not part for part in parts), entry

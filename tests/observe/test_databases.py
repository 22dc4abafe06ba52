import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from dscache.observe.hooks import observe
from dscache.observe.reads import holds


def write(number, path="my words.db"):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"drop table if exists t; create table t as select {number} as n")


def select(target, *statements, **options):
    with closing(sqlite3.connect(target, **options)) as database:
        for statement in statements:
            database.execute(*statement)
        return database.execute("select max(n) from t").fetchone()


@pytest.mark.parametrize(
    "read",
    [
        lambda: select(Path("my words.db").absolute().as_uri() + "?mode=ro", uri=True),
        lambda: select("file:my%20words.db?immutable=1", uri=True),
        lambda: select(":memory:", ["attach database 'my words.db' as other"]),
        lambda: select(":memory:", ["ATTACH ? AS other", ["my words.db"]]),
    ],
)
def test_a_database_counts_by_uri_and_when_attached(code, follows, read):
    write(1)
    follows(read, lambda: write(2))


def test_a_commit_that_is_only_in_the_journal_counts(code, follows):
    write(1)
    select("my words.db", ["pragma journal_mode=wal"])
    with closing(sqlite3.connect("my words.db", isolation_level=None)) as writer:
        follows(
            lambda: select("my words.db"),
            lambda: writer.execute("insert into t values (2)"),
            harmless=lambda: writer.execute("select * from t").fetchall(),
        )


def test_a_database_whose_path_sql_works_out_is_in_doubt(code):
    write(1)
    with observe() as reads:
        select(":memory:", ["attach 'my ' || 'words.db' as other"])
    assert not all(map(holds, reads))


@pytest.mark.parametrize("query", ["select * from 'a.csv'", "select * from read_csv('*.csv')"])
def test_a_file_that_a_duckdb_query_names_counts(code, follows, query):
    duckdb = pytest.importorskip("duckdb")
    code.write("a.csv", "n\n1")
    follows(lambda: duckdb.connect().sql(query).fetchall(), lambda: code.write("a.csv", "n\n2"))


def test_duckdb_still_finds_a_table_among_its_callers_variables(code):
    duckdb, arrow = pytest.importorskip("duckdb"), pytest.importorskip("pyarrow")
    sizes = arrow.table({"n": [1]})
    with observe():
        assert duckdb.sql("select * from sizes").fetchall() == [(sizes["n"][0].as_py(),)]

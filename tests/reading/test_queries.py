"""A table's `query`: DuckDB gives what Spark does, and the advice of errors works without Java."""

import uuid
from datetime import UTC, date, datetime

import pandas as pd
import pyarrow as pa
import pytest

from adaptdiv_spark import InputError, recommend
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.process import ProcessEngine
from adaptdiv_spark.io.expressions import needs_spark
from adaptdiv_spark.io.opening import open_table
from adaptdiv_spark.io.tables import CandidateTable, Table
from tests.reading.conftest import assert_stops, write

PAGES = pa.table(
    {
        "User": ["007", "7", "7", "123456789012345678", None],
        "sku": ["a-1", "a-2", "b-1", "c", "a-1"],
        "stars": ["4", "5", "1", None, "3"],
        "Größe": [1.5, 2.5, None, -2.5, 0.0],
        "day": ["2024-03-01", "2024-03-02 10:00:00", "2024-02-29", None, "2024-03-01T23:00:00Z"],
        "at": [datetime(2024, 3, 1, hour) for hour in (0, 5, 10, 20, 23)],
        "shown": [["a", "b"], [], None, ["c", None], ["a"]],
        "maker": [{"country": "fr"}, {"country": None}, None, {"country": "de"}, {"country": "fr"}],
    }
)
QUERIES = [
    "SELECT *, split_part(sku, '-', 1) AS Product FROM source;",
    "SELECT DISTINCT `user` AS u, left(sku, 1) AS p FROM source",
    "SELECT user, stars * `größe` AS x, CAST(`Größe` AS BIGINT) AS n FROM source WHERE stars >= 4",
    "SELECT sku FROM source WHERE user = 123456789012345679 OR user IN ('007')",
    "SELECT user, item, array_contains(shown, 'a') AS a FROM source "
    "LATERAL VIEW explode(shown) AS item",
    "SELECT user, x FROM source LATERAL VIEW OUTER explode(shown) t AS x",
    "SELECT explode(split(sku, '-')) AS part, maker.country FROM source",
    "SELECT user, count(*) AS n, sum(stars) AS s, max(at) AS t, count(DISTINCT sku) AS d "
    "FROM source GROUP BY user HAVING count(*) > 0",
    "SELECT sku, at FROM (SELECT *, row_number() OVER (PARTITION BY user ORDER BY stars DESC) AS n "
    "FROM source) WHERE n = 1",
    "WITH busy AS (SELECT user, avg(stars) AS mean FROM source GROUP BY 1) "
    "SELECT sku, mean FROM source LEFT JOIN busy USING (user)",
    "SELECT sku FROM source WHERE user IN (SELECT user FROM source WHERE stars = 1) "
    "UNION ALL SELECT user FROM source",
    "SELECT sku, CAST(day AS TIMESTAMP) AS t, to_date(at) AS d, hour(at) AS h FROM source "
    "WHERE day >= '2024-03-01' AND datediff(current_date(), at) = 1",
]
NOW = datetime(2024, 3, 1, 20, tzinfo=UTC)


def result_of(engine, given, kind=Table, **keys):
    opened = open_table(engine, "items", kind(**keys), given, now=NOW)
    return opened.collect(engine, opened.scan.schema.names)[0]


@pytest.mark.slow
def test_a_query_gives_what_spark_does(spark):
    def rows(engine, query):
        found = result_of(engine, PAGES, query=query, time_zone="Asia/Tokyo")
        texts = [name.lower() for name in found.column_names]
        for place, column in enumerate(found.columns):
            if pa.types.is_timestamp(column.type):
                found = found.set_column(place, "time", column.cast(pa.int64()))
        return texts, sorted(zip(*(own.to_pylist() for own in found.columns), strict=True), key=str)

    with Job.of(spark, {"interactions": {}}, {}) as job, ProcessEngine() as process:
        for query in QUERIES:
            ours = rows(process, query)
            assert ours[1], query
            assert ours == rows(job.engine, query), query


@pytest.mark.parametrize(
    "query",
    [
        "SELECT * FROM source JOIN shop.users USING (user)",
        "SELECT * FROM read_csv('a.csv')",
        "SELECT * FROM source LIMIT 3",
        "SELECT xxhash64(user) AS user FROM source",
        "SELECT * FROM source TABLESAMPLE (10 PERCENT)",
        "DROP TABLE source",
    ],
)
def test_other_queries_are_left_to_spark(query):
    assert needs_spark(query)


def test_a_query_is_on_the_tables_clock():
    query = (
        "SELECT CAST(day AS TIMESTAMP) AS t, current_date() AS Today FROM source WHERE stars = 5"
    )
    found = result_of(ProcessEngine(), PAGES, query=query, time_zone="Asia/Tokyo")
    assert found.to_pylist() == [
        {"t": datetime(2024, 3, 2, 1, tzinfo=UTC), "Today": date(2024, 3, 2)}
    ]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("SELECT nope FROM source", "items.query, on the columns User, sku.*nope"),
        ("SELECT CAST(sku AS INT) AS n FROM source", "items.query.*a-1"),
        ("SELECT DISTINCT 1 / (stars - 4) AS n FROM source", "items.query.*divides by 0"),
        ("SELECT * FROM source WHERE sku > '2024-01-01'", "not ISO 8601: a-1"),
        ("SELECT *, 1 AS sku FROM source", "2 columns named 'sku'"),
        ("stars > 1", "must be a SELECT"),
    ],
)
def test_a_query_that_fails_stops_with_its_cause(query, words):
    with pytest.raises(InputError, match=words):
        result_of(ProcessEngine(), PAGES, query=query)


def test_ids_that_are_floats_are_cast_as_the_error_advises(run):
    write({"log.parquet": pa.table({"user": [1.0, 2.0, 2.0], "item": [10, 10, 11]})})
    assert_stops(run({}, interactions={"path": "log.parquet"}), "Cast", "interactions.query")
    query = "SELECT CAST(user AS BIGINT) AS user, item FROM source"
    done = run({}, interactions={"path": "log.parquet", "query": query})
    assert (done.record["engine"], done.lists) == (
        "process",
        {"1": ["11", "12"], "2": ["12", "13"]},
    )


def test_malformed_lines_are_counted_before_a_query(run):
    tables, query = {"log": "user,item u,10 v,10,x v,11"}, "SELECT DISTINCT * FROM source"
    assert_stops(run(tables, interactions={"query": query}), "1 malformed of 3 rows")
    done = run(tables, interactions={"query": query, "malformed_share": 0.5})
    assert done.rows["interactions"] == {"read": 3, "kept": 2, "left_out": {"malformed": 1}}


def test_an_id_in_scientific_form_is_left_out_as_the_error_advises(run):
    tables = {"log": "user,item u,10 v,10 v,11", "items": "item 10 11 12 9e+05"}
    assert_stops(run(tables), 'missing = ["9e+05"]')
    assert run(tables, items={"missing": ["9e+05"]}).lists == {"u": ["11", "12"], "v": ["12"]}


@pytest.mark.parametrize("query", [None, "SELECT CAST(user AS STRING) AS user, item FROM source"])
def test_uuids_are_read_as_their_usual_text(run, session, query):
    one, two = uuid.UUID(int=1), uuid.UUID(int=2**100)
    users = pa.array([one.bytes, two.bytes, two.bytes, None], pa.uuid())
    write({"log.parquet": pa.table({"user": users, "item": [10, 10, 11, 12]})})
    done = run({}, interactions={"path": "log.parquet"} | ({"query": query} if query else {}))
    assert done.lists == {str(one): ["11", "12"], str(two): ["12", "13"]}


def test_pandas_cells_that_arrow_does_not_know():
    from pyspark.sql import Row

    user = uuid.UUID(int=1)
    frame = pd.DataFrame({"user": [user], "band": pd.cut([1], [0, 2])})
    frame["recommendations"] = [[Row(item="a", rating=0.5), Row(item="b", rating=0.25)]]
    assert result_of(ProcessEngine(), frame, CandidateTable).to_pylist() == [
        {"user": str(user), "band": "(0, 2]", "item": item, "score": score}
        for item, score in (("a", 0.5), ("b", 0.25))
    ]


def test_an_error_names_a_table_as_its_caller_does():
    aliases = {"items": "`candidates`", "items.user": "`user`"}
    table = CandidateTable(user="customer")
    with pytest.raises(
        InputError, match="^`candidates` has no column .* Set `user` to one of them.$"
    ):
        open_table(ProcessEngine(), "items", table, PAGES, aliases=aliases).roles()


@pytest.mark.parametrize("kind", [object, float])
def test_an_empty_frame_is_an_empty_table_whatever_its_types(kind):
    blocked = pd.DataFrame({"user": [], "item": []}, dtype=kind)
    config = {"candidates": {"model": "popularity"}, "rerank": {"method": "none", "count": 1}}
    log = pd.DataFrame({"user": ["u", "v"], "item": ["a", "b"]})
    with recommend(None, config, interactions=log, blocked=blocked) as result:
        assert sorted(result.lists["user"] + result.lists["item"]) == ["ub", "va"]

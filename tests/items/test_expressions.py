"""Expressions on the catalogue: DuckDB's results against Spark itself, and text read by its use."""

import datetime
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import sql
from adaptdiv_spark.io.expressions import evaluate, needs_spark
from adaptdiv_spark.io.times import with_zone

DAYS = [datetime.date(2024, 1, 1), datetime.date(2024, 2, 29), datetime.date(1999, 12, 31)]
CELLS = {
    "small": (pa.int32(), [0, 1, -1, 3, 7]),
    "big": (pa.int64(), [0, 2, -5, 100, 1001]),
    "real": (pa.float64(), [0.0, -0.0, 0.3, -2.5, 9.99, 3.0, math.nan]),
    "single": (pa.float32(), [0.0, 0.3, 9.99, -1.5]),
    "money": (pa.decimal128(8, 2), [Decimal(text) for text in ("0", "0.30", "9.99", "-12.05")]),
    "word": (pa.string(), ["", "a", "A", " a ", "a_b", "a%", "a\nb", "Straße", "ΟΔΟΣ", "007"]),
    "flag": (pa.bool_(), [True, False]),
    "day": (pa.date32(), DAYS),
    "price": (pa.float64(), [0.0, 1.005, 2.5, -2.5, 9.99, 0.25, 1234.0]),
    "at": (pa.timestamp("us"), [datetime.datetime(2024, 1, 1, hour) for hour in (0, 1, 23)]),
    "written": (pa.string(), ["2024-01-01", "2024-02-29 10:00:00", "2024-01-01T08:00:00Z", "2024"]),
    "tags": (pa.list_(pa.string()), [[], ["a"], ["A", None], ["a", None, "007"]]),
}
GRAMMAR = {
    "N": (
        "small;big;real;single;money;0;3;-1;0.1;9.99;0.3;1e1;3000000000;CAST(NULL AS INT)",
        "{N} + {N};{N} - {N};({N}) * ({N});({N}) / nullif({N}, 0);small % nullif(big, 0);real % 2;"
        "-({N});abs({N});least({N}, {N});greatest({N}, {N}, {N});coalesce({N}, {N});length({T});"
        "IF({B}, {N}, {N});CASE WHEN {B} THEN {N} WHEN {B} THEN {N} END;CAST({B} AS INT);"
        "CASE {T} WHEN 'a' THEN {N} ELSE {N} END;CAST({N} AS DOUBLE);CAST(money AS BIGINT);"
        "IF(small <> 0, ({N}) / small, 0);sqrt({N});datediff(day, '2024-01-15');"
        "ln({N});log10({N});log(2, {N});exp(money);pow({N}, 2);round({N});round(price, 2);"
        "floor(price);ceil(money);CAST(price AS INT);CAST(price AS DECIMAL(9, 1));small % 2.0;"
        "instr({T}, 'a');size(tags);size(split({T}, '_'));year({D});month({D});day({D});hour(at);"
        "dayofweek({D});datediff({D}, {D});try_cast({T} AS INT);try_cast({T} AS DOUBLE)",
    ),
    "D": (
        "day;day;DATE '2024-02-29';to_date(at);CAST(written AS DATE);to_date(written)",
        "date_add({D}, 3);date_sub({D}, small);({D}) + 1;coalesce({D}, {D});greatest({D}, {D});"
        "to_date('24.12.2023', 'dd.MM.yyyy');CAST(({D}) - INTERVAL 1 MONTH AS DATE);"
        "CAST(timestamp_seconds(big * 100000) AS DATE);to_date(timestamp_millis(big))",
    ),
    "T": (
        "word;word;'a';'007';\"A\"",
        # Never nested: Spark's optimiser takes lower(upper(x)) for lower(x).
        "lower(word);upper(word);trim({T});coalesce({T}, {T});IF({B}, {T}, NULL);least({T}, {T});"
        "CAST(big AS STRING);nullif({T}, 'a');trim('0a', {T});ltrim({T});rtrim('b', {T});"
        "trim(LEADING '0' FROM {T});substring({T}, small, small + 1);substr({T}, -3, 2);"
        "substring({T}, 2);left({T}, small);replace({T}, 'a', 'xy');concat(word, {T}, big);"
        "({T}) || small;split_part({T}, '_', 2);split({T}, '[_0]')[0];CAST(price AS STRING);"
        "regexp_extract({T}, '([a-z]+)', 1);CAST(money AS STRING);CAST(at AS STRING);"
        "CAST({D} AS STRING);CAST({B} AS STRING);hex(word)",
    ),
    "B": (
        "flag;flag;true;false;day >= '2024-01-01';day = DATE '2024-02-29';big LIKE '1%';big = '2'",
        "{B} AND {B};{B} OR {B};NOT {B};({B});{N} = {N};{N} <> {N};{N} < {N};{N} <= {N};{N} > {N};"
        "{N} >= {N};{N} <=> {N};{T} = {T};{T} < {T};{N} BETWEEN {N} AND {N};{N} IN (0, 3, 0.3);"
        "{N} NOT BETWEEN 0 AND 5;{N} NOT IN (1, NULL);{T} IN ('a', '007');{N} IS NULL;"
        r"{T} IS NOT NULL;({B}) IS NOT TRUE;{T} LIKE 'a%';{T} NOT LIKE '_';{T} LIKE 'a\_b';"
        r"{T} LIKE '%\%';{T} LIKE 'a_b';{T} ILIKE '%A%';startswith({T}, 'a');endswith({T}, 'b');"
        "contains({T}, '0');array_contains(tags, {T});(big <> 0 AND 10 / big > 1);({B}) = ({B});"
        r"{T} RLIKE '^\\d+';{T} LIKE {T};price LIKE '%.99';isnan(real);{D} < {D};at >= {D};"
        "at < '2024-01-01 12:00:00';written <= {D};at > written;at - INTERVAL 2 HOURS > {D};"
        "{N} IN (small, big);{T} IS DISTINCT FROM {T};CAST(small AS BOOLEAN)",
    ),
}


def random_expression(draw, kind, depth):
    return filled(draw, draw.choice(GRAMMAR[kind][depth > 0].split(";")), depth)


def filled(draw, form, depth):
    while (place := form.find("{")) >= 0:
        part = random_expression(draw, form[place + 1], depth - draw.choice([1, 1, 2]))
        form = form[:place] + part + form[place + 3 :]
    return form


@pytest.fixture
def on_spark(spark):
    with Job.of(spark, {"interactions": {}}, {}) as job:
        yield job.engine.sql_on


def no_spark(_table, expression):
    raise AssertionError(f"{expression} went to Spark")


def test_what_translates_means_what_it_does_in_spark(spark, on_spark):
    if spark.conf.get("spark.sql.ansi.enabled") != "true":
        pytest.skip("the translation follows ANSI mode, the default from Spark 4 on")
    draw = random.Random(0)
    rows = pa.table(
        {
            name: pa.array(draw.choices([*values, None], k=60), kind)
            for name, (kind, values) in CELLS.items()
        }
    )
    ours, source = {}, with_zone(rows, "UTC")
    forms = [form for kind in GRAMMAR.values() for level in kind for form in level.split(";")]
    texts = [filled(draw, form, 1) for form in forms]
    texts += [random_expression(draw, draw.choice("NNBBBTD"), 3) for _ in range(40)]
    for text in texts:
        assert not needs_spark(text), text
    with sql.connected(source) as duck:
        for text in texts:
            query = sql.translate(sql.parse(f"SELECT {text} AS value FROM source"), duck)
            ours[text] = duck.sql(query).to_arrow_table()["value"].combine_chunks()
    named = [f"{text} AS result_{number}" for number, text in enumerate(ours)]
    theirs = on_spark(rows, f"struct({', '.join(named)})")
    for (text, values), expected in zip(ours.items(), theirs.flatten(), strict=True):
        if pa.types.is_floating(values.type):
            # Spark rounds a quotient of decimals, to six places or more. DuckDB gives a double.
            leeway = {"atol": 1e-5, "rtol": 1e-6} if "/" in text else {"rtol": 1e-14}
            expected = expected.cast(pa.string()) if "decimal" in str(expected.type) else expected
            expected = expected.cast(pa.float64())
            assert values.is_null().to_pylist() == expected.is_null().to_pylist(), text
            np.testing.assert_allclose(values, expected, **leeway, err_msg=text)
        else:
            assert values.to_pylist() == expected.to_pylist(), text


SHOP = pa.table(
    {
        "ean": ["9780306406157", "4006381333931", "007", "7"],
        "Price": ["9.99", "100", "20", ""],
        "list price": ["10", "99", "100", "5"],
        "in_stock": ["yes", "no", "Y", None],
        "sold": [0, 1, 1, None],
        "code": ["123456789012345678", "123456789012345679", "1", "2"],
        "added": ["2024-01-01", "2024-03-01 10:00:00", "2023-05-05", None],
        "released": ["12/24/2027", "1/5/2024", None, "02/28/2026"],
        "stock": [-3, 0, 5, None],
        "seen": ["2024-03-01T23:30:00Z", "2024-03-02 08:00:00+09:00", "1709251200", None],
        "note": ["1", "n/a", "2", "3"],
    }
)
BY_USE = {
    "ean NOT LIKE '978%'": [False, True, True, True],
    "ean = '007'": [False, False, True, False],
    "ean IN ('7')": [False, False, False, True],
    "ean = 7": [False, False, True, True],
    "ean LIKE '0%' AND ean < 10": [False, False, True, False],
    "price < 100": [True, False, True, None],
    "price < `list price`": [True, False, True, None],
    "coalesce(price, 0) BETWEEN 0 AND 10": [True, False, False, True],
    "in_stock": [True, False, True, None],
    "in_stock = true AND NOT sold": [True, False, False, None],
    "in_stock = 'yes'": [True, False, False, None],
    "IF(in_stock, price, 0) > 10": [False, False, True, False],
    "CASE ean WHEN '7' THEN true ELSE in_stock END": [True, False, True, True],
    "code = 123456789012345678": [True, False, False, False],
    "added >= '2024-01-01'": [True, True, False, None],
    "datediff(DATE '2024-03-02', added) < 30": [False, True, False, None],
    "added < current_date()": [True, True, True, None],
    "added >= '2024-03'": [False, True, False, None],
    "to_date(released, 'M/d/yyyy') <= '2026-03-01'": [False, True, None, True],
    "datediff(DATE '2024-03-02', seen) = 1": [True, True, True, None],
    "trim('0', ean) = '7'": [False, False, True, True],
    "coalesce(stock, 0) > 0 AND stock % 2.0 = 1": [False, False, True, False],
}


@pytest.mark.parametrize("expression", BY_USE)
def test_text_is_read_as_it_is_used(expression):
    assert evaluate(expression, SHOP, "flag", no_spark).to_pylist() == BY_USE[expression]


def test_spark_is_given_text_read_in_the_same_way(on_spark):
    bits = " + ".join(f"IF({text}, {2**bit}, 0)" for bit, text in enumerate(BY_USE))
    expression = f"bround({bits})"
    assert needs_spark(expression)
    expected = [
        sum(2**bit for bit, met in enumerate(row) if met)
        for row in zip(*BY_USE.values(), strict=True)
    ]
    assert evaluate(expression, SHOP, "number", on_spark).to_pylist() == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("stock", [False, False, True, None]),
        ("coalesce(stock, 0)", [False, False, True, False]),
        ("stock - 1", [False, False, True, None]),
        ("NOT (stock - 1)", [True, True, False, None]),
        ("stock = true", [False, False, True, None]),
        ("IF(stock - 1, 1, -1)", [False, False, True, False]),
        ("CAST(stock AS BOOLEAN)", [False, False, True, None]),
        ("CAST(stock - 1 AS BOOLEAN)", [False, False, True, None]),
    ],
)
def test_a_number_is_true_only_above_0(expression, expected):
    assert evaluate(expression, SHOP, "flag").to_pylist() == expected


@pytest.mark.parametrize(
    ("expression", "zone", "expected"),
    [
        ("datediff(current_date(), seen)", "UTC", [0, 0, 0, None]),
        ("datediff(current_date, seen)", "Asia/Tokyo", [0, 0, 1, None]),
        ("datediff(now(), added)", "Asia/Tokyo", [61, 1, 302, None]),
        ("seen > current_timestamp() - INTERVAL 45 MINUTES", "Asia/Tokyo", [1, 0, 0, None]),
        ("seen > '2024-03-01T23:15:00Z'", "Asia/Tokyo", [1, 0, 0, None]),
        ("length('now()')", "UTC", [5, 5, 5, 5]),
    ],
)
def test_the_present_is_the_given_instant_on_the_tables_clock(expression, zone, expected):
    now = datetime.datetime(2024, 3, 1, 23, 59, tzinfo=datetime.UTC)
    assert evaluate(expression, SHOP, "number", now=now, zone=zone).to_pylist() == expected


def test_duckdb_reaches_no_file(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(InputError, match="disabled"), sql.connected(SHOP) as duck:
        duck.sql(f"SELECT * FROM read_csv('{tmp_path}/a.csv')")


def test_small_integers_and_a_structs_fields():
    rows = pa.table({"n": pa.array([2, 100], pa.int8()), "maker": [{"Age": "7"}, {"Age": "30"}]})
    assert evaluate("IF(maker.age > 10, n * 100, n)", rows, "number").to_pylist() == [2, 10_000]


def test_a_long_chain_is_computed():
    chain = " OR ".join(f"price = {price}" for price in range(20, 1000, 2))
    assert evaluate(chain, SHOP, "flag", no_spark).to_pylist() == [False, True, True, None]


def test_a_number_can_be_made_of_numbers_and_flags():
    rows = pa.table({"margin": ["1,5", "2", None], "sale": ["yes", "no", "no"]})
    values = evaluate("2 * margin + sale", rows, "number", no_spark, decimal=",")
    assert values.to_pylist() == [4, 4, None]
    assert evaluate("0.5", rows, "number", no_spark).to_pylist() == [0.5] * 3


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("note < 3", "column 'note', holds 'n/a', which is not a number"),
        ("round(note) < 3", "column 'note', holds 'n/a', which is not a number"),
        ("bround(note + 0) < 3", "column 'note', holds 'n/a', which is not a number"),
        ("released <= '2026-03-01'", "holds '12/24/2027', which is not an ISO 8601 date"),
        ("released = '2027-12-24'", "holds '12/24/2027', which is not an ISO 8601 date"),
        ("released <= '03/01/2026'", "holds '12/24/2027', which is not an ISO 8601 date"),
        ("released <= added", "which is not an ISO 8601 date"),
        ("added <= '03/01/2026'", "not ISO 8601: 03/01/2026"),
        ("sum(price) > 1", "from each row by itself"),
        ("price > current_date()", "holds '9.99', which is not an ISO 8601 date"),
        ("note < price", "column 'note', holds 'n/a', which is not a number"),
        ("NOT note", "holds 'n/a', which is not true or false"),
        ("ean = books", "no columns named 'books'"),
        ("price / sold > 1", "divides by 0"),
        ("lower(ean)", "gives string, and must give a flag"),
    ],
)
def test_what_cannot_be_computed_stops_with_its_cause(expression, message):
    with pytest.raises(InputError, match=message):
        evaluate(expression, SHOP, "flag", no_spark)


@pytest.mark.parametrize(
    "expression",
    [
        "ean RLIKE '^(?!9)'",
        "soundex(note) = 'N000'",
        "try_to_date(note) IS NULL",
        "to_date(note, 'EEE d MMM') IS NULL",
        "prices['fr'] > 1",
        "element_at(tags, 1) = 'a'",
        "a IN (SELECT a FROM other)",
        "a LIKE 'x!%' ESCAPE '!'",
        "a = 'it''s'",
        r"a = '\u0041'",
        "a > 1; b",
        "a >",
        "",
    ],
)
def test_the_rest_is_left_to_spark(expression):
    assert needs_spark(expression)

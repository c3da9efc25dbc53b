"""Expressions on the catalogue: the subset against Spark itself, and text read by its use."""

import datetime
import math
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
import sqlglot

from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.io import sql_subset
from adaptdiv_spark.io.expressions import evaluate, needs_spark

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
    "tags": (pa.list_(pa.string()), [[], ["a"], ["A", None], ["a", None, "007"]]),
}
GRAMMAR = {
    "N": (
        "small;big;real;single;money;0;3;-1;0.1;9.99;0.3;1e1;3000000000;CAST(NULL AS INT)",
        "{N} + {N};{N} - {N};({N}) * ({N});({N}) / nullif({N}, 0);small % nullif(big, 0);real % 2;"
        "-({N});abs({N});least({N}, {N});greatest({N}, {N}, {N});coalesce({N}, {N});length({T});"
        "IF({B}, {N}, {N});CASE WHEN {B} THEN {N} WHEN {B} THEN {N} END;CAST({B} AS INT);"
        "CASE {T} WHEN 'a' THEN {N} ELSE {N} END;CAST({N} AS DOUBLE);CAST(money AS BIGINT);"
        "IF(small <> 0, ({N}) / small, 0);sqrt({N});datediff(day, '2024-01-15')",
    ),
    "T": (
        "word;word;'a';'007';\"A\"",
        # Never nested: Spark's optimiser takes lower(upper(x)) for lower(x).
        "lower(word);upper(word);trim({T});coalesce({T}, {T});IF({B}, {T}, NULL);least({T}, {T});"
        "CAST(big AS STRING);nullif({T}, 'a')",
    ),
    "B": (
        "flag;flag;true;false;day >= '2024-01-01';day = DATE '2024-02-29';big LIKE '1%';big = '2'",
        "{B} AND {B};{B} OR {B};NOT {B};({B});{N} = {N};{N} <> {N};{N} < {N};{N} <= {N};{N} > {N};"
        "{N} >= {N};{N} <=> {N};{T} = {T};{T} < {T};{N} BETWEEN {N} AND {N};{N} IN (0, 3, 0.3);"
        "{N} NOT BETWEEN 0 AND 5;{N} NOT IN (1, NULL);{T} IN ('a', '007');{N} IS NULL;"
        r"{T} IS NOT NULL;({B}) IS NOT TRUE;{T} LIKE 'a%';{T} NOT LIKE '_';{T} LIKE 'a\_b';"
        r"{T} LIKE '%\%';{T} LIKE 'a_b';{T} ILIKE '%A%';startswith({T}, 'a');endswith({T}, 'b');"
        "contains({T}, '0');array_contains(tags, {T});(big <> 0 AND 10 / big > 1);({B}) = ({B})",
    ),
}


def random_expression(draw, kind, depth):
    form = draw.choice(GRAMMAR[kind][depth > 0].split(";"))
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


def test_the_subset_means_what_it_does_in_spark(spark, on_spark):
    if spark.conf.get("spark.sql.ansi.enabled") != "true":
        pytest.skip("the subset follows ANSI mode, the default from Spark 4 on")
    draw = random.Random(0)
    rows = pa.table(
        {
            name: pa.array(draw.choices([*values, None], k=60), kind)
            for name, (kind, values) in CELLS.items()
        }
    )
    ours = {}
    for text in [
        "ln(real)",
        "ln(small)",
        "exp(money)",
        "money / 7",
        "big / 3.0",
        "0.1 + 0.2 = 0.3",
    ]:
        ours[text] = sql_subset.compute(sqlglot.parse_one(text, read="spark"), rows)
    for _ in range(300):
        text = random_expression(draw, draw.choice("NNBBBT"), 3)
        assert not needs_spark(text)
        try:
            ours[text] = sql_subset.compute(sqlglot.parse_one(text, read="spark"), rows)
        except pa.ArrowInvalid:  # an overflow, or more digits than Arrow has: Spark's to judge
            continue
    assert len(ours) > 250
    named = [f"{text} AS result_{number}" for number, text in enumerate(ours)]
    theirs = on_spark(rows, f"struct({', '.join(named)})")
    for (text, values), expected in zip(ours.items(), theirs.flatten(), strict=True):
        if pa.types.is_floating(values.type):
            assert values.is_null().to_pylist() == expected.is_null().to_pylist(), text
            np.testing.assert_allclose(values, expected, rtol=1e-14, err_msg=text)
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
}


@pytest.mark.parametrize("expression", BY_USE)
def test_text_is_read_as_it_is_used(expression):
    assert evaluate(expression, SHOP, "flag", no_spark).to_pylist() == BY_USE[expression]


def test_spark_is_given_text_read_in_the_same_way(on_spark):
    bits = " + ".join(f"IF({text}, {2**bit}, 0)" for bit, text in enumerate(BY_USE))
    expression = f"round({bits})"
    assert needs_spark(expression)
    expected = [
        sum(2**bit for bit, met in enumerate(row) if met)
        for row in zip(*BY_USE.values(), strict=True)
    ]
    assert evaluate(expression, SHOP, "number", on_spark).to_pylist() == expected


def test_a_long_chain_is_computed():
    chain = " OR ".join(f"price = {price}" for price in range(20, 1200, 2))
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
        "ean RLIKE '^9'",
        "try_cast(note AS INT) > 1",
        "maker.country = 'fr'",
        "a IN (b, c)",
        "a LIKE b",
        "a LIKE 'x!%' ESCAPE '!'",
        "trim(LEADING '0' FROM a) = '7'",
        r"a = '\u0041'",
        "a > 1; b",
        "a >",
        "",
    ],
)
def test_the_rest_is_left_to_spark(expression):
    assert needs_spark(expression)

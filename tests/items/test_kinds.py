"""Numbers, vectors and texts: from their cells to similarities and named values."""

import math
import random

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.items import attributes, kinds
from adaptdiv_spark.items import columns as read
from adaptdiv_spark.items.columns import AttributeSource

WHERE = ("The column", "items")


def source(**keys):
    return AttributeSource(column="c", **keys)


def keys_of(count):
    return np.arange(count, dtype=np.uint64)


def similarities(described):
    return (1 + described.vectors @ described.vectors.T) / 2


def titles(rows):
    return [f"item {row}" for row in rows]


def vectors_of(cells, **keys):
    ids = pa.array(list("abcdefgh"))
    return read.vectors_of_column(pa.chunked_array([cells]), source(**keys), ids, *WHERE)


@pytest.mark.parametrize(
    ("cells", "keys", "kind"),
    [
        ([[0.1, 0.2], None], {}, "vector"),
        (["[0.1, -2e-3]", "", "[0.5 1]"], {}, "vector"),
        ([[1, 2], [3]], {}, "values"),
        ([[7, 2, 0, 0], [3, 9, -1, -1]], {}, "values"),
        ([[100, -3], [7, 99]], {}, "vector"),
        ([[1, 0, 1], [1, 1, 0]], {}, "vector"),
        (["[100, -3]", "[7, -99]"], {}, "vector"),
        (["[1, 2]", "[3]"], {}, "values"),
        ([9.99, 10.0, None], {}, "number"),
        (["9,99", "10"], {}, "number"),
        (["9.99", "10", "ask"], {}, "number"),
        (["$9.99", "$10"], {"pattern": r"[\d.]+"}, "number"),
        ([9.99, 10.0], {"bucket": 5}, "values"),
        ([9.99, 10.0], {"kind": "values"}, "values"),
        ([1995.0, math.nan], {}, "values"),
        (["1995.0", "007"], {}, "values"),
        (["1.2.3", "01.02.2024"], {}, "values"),
        (["3,7", "4"], {"separator": ","}, "values"),
        (["8.5", "S", "M"], {}, "values"),
        ([None, None], {}, "values"),
    ],
)
def test_the_kind_follows_from_the_cells(cells, keys, kind):
    assert read.kind_of_column(pa.chunked_array([cells]), source(**keys), None, *WHERE) == kind


@pytest.mark.parametrize("keys", [{}, {"separator": "|"}, {"separator": "/", "pattern": "a(.*)"}])
def test_values_are_those_of_reading_one_cell_at_a_time(keys):
    draw, rule = random.Random(0), source(missing=["N/A", "Ä"], **keys)
    pieces = ["a", "B", " ", "|", "/", "n/a", "ä", "a\u0308", "ß", "\u00a0", "\x1f"]
    cells = ["".join(draw.choices(pieces, k=draw.randrange(5))) for _ in range(2000)] + [None]
    expected, placeholders = [], {"", "n/a", "ä"}
    for row, cell in enumerate(cells):
        if cell and read.spelling(cell) not in placeholders:
            text = cell.partition("a")[2] if rule.pattern else cell
            parts = map(read.spelling, text.split(rule.separator) if rule.separator else [text])
            if read.spelling(text) not in placeholders:
                expected += [(row, part) for part in parts if part not in placeholders]
    rows, values = read.values_of_column(pa.chunked_array([cells]), rule, None, *WHERE)
    assert list(zip(rows, values.to_pylist(), strict=True)) == expected


@pytest.mark.parametrize("cell", ["ask", "inf"])
def test_a_cell_that_is_no_number_stops_unless_it_is_listed_as_missing(cell):
    column = pa.chunked_array([["9.99", cell, None, "10"]])
    with pytest.raises(InputError, match=f"holds '{cell}', which is no number"):
        read.numbers_of_column(column, source(), None, *WHERE)
    rows, numbers = read.numbers_of_column(column, source(missing=[cell]), None, *WHERE)
    assert (rows.tolist(), numbers.tolist()) == ([0, 3], [9.99, 10])


def test_near_numbers_are_alike_whatever_the_unit_and_despite_an_outlier():
    prices = np.r_[9.99, 10.01, np.geomspace(5, 500, 97), 1e12]
    alike = similarities(kinds.of_numbers(prices, None))
    assert alike[0, 1] > 0.9999
    assert alike[2, -2] == pytest.approx(0, abs=1e-6)
    assert (np.diff(alike[2, 2:]) <= 1e-6).all()
    np.testing.assert_allclose(similarities(kinds.of_numbers(prices * 100, None)), alike, atol=1e-6)


@pytest.mark.parametrize(
    ("numbers", "names", "labels"),
    [
        ([1.5, 4, 2, 3], ["1.5 to 2", "3 to 4"], [0, 1, 0, 1]),
        ([-1, 0, 0, 0, 0, 7], ["-1", "0", "7"], [0, 1, 1, 1, 1, 2]),
        ([0, 0], ["0"], [0, 0]),
    ],
)
def test_a_number_has_a_range_as_its_value(numbers, names, labels):
    described = kinds.of_numbers(np.array(numbers, float), 2)
    assert (described.names, described.labels.tolist()) == (names, labels)
    assert np.isfinite(described.vectors).all()


@pytest.mark.parametrize(
    ("cells", "keys"),
    [
        ([[3.0, -4.0], None, [], [0.0, 0.0], [math.nan, math.nan], [-1.0, 0.0]], {}),
        (pa.array([[3, -4], None, None, [0, 0], None, [-1, 0]], pa.list_(pa.int8(), 2)), {}),
        (["[3, -4]", None, "[]", "0,0", "none", "[-1e0  0. ]"], {"missing": ["None"]}),
        (["3|-4", "", " ", "0|0", "nan|nan", "-1|0"], {"separator": "|"}),
    ],
)
def test_a_vector_without_a_direction_is_missing(cells, keys):
    rows, vectors = vectors_of(cells, **keys)
    assert (rows.tolist(), vectors.tolist()) == ([0, 5], [[3, -4], [-1, 0]])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([[1.0, 2.0], None, [1.0]], "2 numbers for the item 'a' but 1 for 'c'"),
        ([[1.0, 2.0], [1.0, math.nan]], "in the vector of the item 'b'"),
        ([[1.0, 2.0], [1.0, None]], "in the vector of the item 'b'"),
        ([[1.0, 2.0], [-math.inf, 1.0]], "in the vector of the item 'b'"),
        (["[1, 2]", "[1, x]"], "not all numbers"),
        ([1.5, 2.5], "Make it an array"),
    ],
)
def test_a_broken_vector_stops(cells, message):
    with pytest.raises(InputError, match=message):
        vectors_of(cells)


@pytest.mark.parametrize(("width", "error"), [(8, 1e-6), (700, 0.02)])
def test_vectors_keep_their_cosines(width, error, monkeypatch):
    monkeypatch.setattr(kinds, "_ROWS_AT_ONCE", 70)
    monkeypatch.setattr(attributes, "SAMPLED_ITEMS", 200)
    draw, group = np.random.default_rng(0), np.arange(400) % 5
    vectors = draw.normal(size=(5, width))[group] + draw.normal(size=(400, width)) / 10
    described = kinds.of_vectors(vectors * 1e-30, keys_of(400), titles, 5, seed=0)
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert described.vectors.shape == (400, min(width, 64))
    np.testing.assert_allclose(similarities(described), (1 + units @ units.T) / 2, atol=error)
    assert len(set(described.labels)) == len(set(zip(described.labels, group, strict=True))) == 5
    leading = [int(name.removeprefix("like item ")) for name in described.names]
    assert described.labels[leading].tolist() == [0, 1, 2, 3, 4]


def descriptions(count):
    draw, topics = random.Random(0), ["kettle pan oven", "tent boots map", "doll kite ball"]
    return [
        f"The {topics[row % 3]} and " + " ".join(f"w{draw.randrange(300)}" for _ in range(2))
        for row in range(count)
    ]


def test_texts_on_one_topic_are_alike_and_name_their_cluster():
    described = kinds.of_texts(pa.array([*descriptions(300), "!"]), keys_of(301), 3, seed=0)
    alike, topic = similarities(described)[:300, :300], np.arange(300) % 3
    same = topic == topic[:, None]
    assert alike[same].mean() > alike[~same].mean() + 0.15
    assert set(described.names) == {"kettle, oven, pan", "boots, map, tent", "ball, doll, kite"}
    assert described.labels[-1] == -1


def test_a_new_text_with_new_words_leaves_the_others_alike():
    texts = pa.array(["aardvark abacus", *descriptions(1000)])
    before = kinds.of_texts(texts[1:], keys_of(1001)[1:], None, seed=0)
    after = kinds.of_texts(texts, keys_of(1001), None, seed=0)
    assert np.abs(similarities(after)[1:, 1:] - similarities(before)).mean() < 0.002
    assert np.mean(after.labels[1:] != before.labels) < 0.02


def test_vectors_in_a_narrow_cone_are_as_unlike_as_those_outside_one():
    axes = np.eye(4)[np.arange(40) % 4]
    for shared in (3, 100):
        described = kinds.of_vectors(np.c_[axes, np.full(40, shared)], keys_of(40), titles, 4, 0)
        expected = np.where(axes @ axes.T, 1, 1 / 3)  # the corners of a tetrahedron
        np.testing.assert_allclose(similarities(described), expected, atol=1e-3)


@pytest.mark.parametrize(
    "topics",
    [
        ("किताब कहानी", "जूता मोजा"),
        ("புத்தகம் கதை", "காலணி சாக்ஸ்"),
        ("红色运动鞋", "无线蓝牙耳机"),
        ("あかいくつ", "ワイヤレスイヤホン"),
        ("รองเท้าวิ่ง", "หูฟังไร้สาย"),
    ],
)
def test_texts_in_any_script_find_their_topics(topics):
    """The last letter tells all texts apart, so whole texts would have nothing in common."""
    texts = [topics[row % 2] + chr(0x4E00 + row) for row in range(40)]
    described = kinds.of_texts(pa.array(texts), keys_of(40), 2, seed=0)
    assert len(set(zip(described.labels, np.arange(40) % 2, strict=True))) == 2
    for label, topic in zip(described.labels, topics, strict=False):
        for term in described.names[label].split(", ")[:2]:
            assert term in (topic.split() if " " in topic else topic)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["a|b", "c"], "a b c"),
        (["a, b", "b, c", "a"], "a b b c a"),
        (["['a', 'b,c']", "['d']"], "a b,c d"),
        (['["a","b"]'], "a b"),
        (["WrappedArray(a, b)"], "a b"),
        (["a|100;b|0", "c|7"], "a b c"),
        (["a:0.5|b:0.25", "c:1"], "a b c"),
        (["doe,jo,1947-", "roe,jo,1960-"], "doe,jo,1947- roe,jo,1960-"),
        (["doe,jo;roe,al", "doe,jo"], "doe,jo roe,al doe,jo"),
    ],
)
def test_lists_are_split_and_names_are_not(cells, values):
    rule = source(**read.list_keys(cells))
    found = read.values_of_column(pa.chunked_array([cells]), rule, None, *WHERE)[1]
    assert found.to_pylist() == values.split()

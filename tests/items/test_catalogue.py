"""Attributes and expressions on the catalogue, through whole jobs."""

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark import api
from adaptdiv_spark.dataset.catalogue import read_catalogue
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from tests.shop import published, record_of

ITEMS = """\
item,ean,margin,age,markets
a,9780306406157,0.5,3,UK|DE
b,4006381333931,2,40,"Korea, Republic of"
b,4006381333931,1,3,fr
c,0071,,3,
"""


def catalogue_of(session, folder, **rules):
    (folder / "items.csv").write_text(ITEMS)
    config = {"interactions": {}, "items": {"path": str(folder / "items.csv")}, "rules": rules}
    with Job.of(session, config | {"users": {}}, {}) as job:
        return read_catalogue(job)


def test_the_rules_get_each_expression_by_item(session, tmp_path):
    catalogue = catalogue_of(
        session,
        tmp_path,
        eligible="ean NOT LIKE '978%'",
        boost="0.2 * margin",
        reserve=[{"where": "age < 30"}, {"where": "margin > 0"}],
        match={"country": "markets"},
    )
    assert catalogue.ineligible.to_pylist() == ["a"]
    assert catalogue.boosts(pa.array(["z", "c", "b", "a"])).tolist() == [0, 0, 0.2, 0.1]
    assert [ids.to_pylist() for ids in catalogue.reserved] == [["a", "c"], ["a", "b"]]
    holds, values = catalogue.matched["country"].matrix(pa.array(["a", "b", "c"]))
    markets = [set(values.take(row.indices).to_pylist()) for row in holds]
    assert markets == [{"uk", "de", "uk|de"}, {"korea, republic of", "fr"}, set()]


def test_spark_computes_what_is_outside_the_subset(spark, tmp_path):
    catalogue = catalogue_of(spark, tmp_path, eligible="ean RLIKE '^[04]0' AND age < 30.5")
    assert catalogue.ineligible.to_pylist() == ["a", "b"]


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"boost": "sqrt(margin - 1)"}, "rules.boost is nan for the item 'a'"),
        ({"eligible": "markets > 1"}, r"rules.eligible.* 'markets', holds 'UK\|DE'"),
        ({"reserve": [{"where": "new"}]}, "rules.reserve.where.* no columns named 'new'"),
    ],
)
def test_a_rule_that_cannot_be_computed_stops(tmp_path, rules, message):
    with pytest.raises(InputError, match=message):
        catalogue_of(None, tmp_path, **rules)


@pytest.mark.parametrize("column", ["vector", "price", "blurb"])
def test_near_copies_are_alike_and_lists_leave_them(session, tmp_path, column):
    group, noise = np.arange(40) // 10, np.random.default_rng(0).normal(size=(40, 4)) / 100
    topics = ["red cotton shirt", "steel frying pan", "oak dining table", "toy racing car"]
    ids = [f"i{item}" for item in range(40)]
    items = {
        "item": ids,
        "vector": list(np.eye(4)[group] + noise),
        "price": (group + 1) * 25 + noise[:, 0],
        "blurb": [topics[number] for number in group],
    }
    kind = {"kind": "text"} if column == "blurb" else {}
    config = {
        "attributes": {"it": {"column": column, "clusters": 4} | kind},
        "rerank": {"count": 4},
        "rules": {"max_per_value": {"it": 1}},
        "output": {"path": str(tmp_path)},
    }
    log = pa.table({"user": list("uuvv"), "item": ["i9", "i19", "i9", "i29"]})
    scores = pa.table({"user": ["u"] * 40, "item": ids, "score": -np.arange(40.0)})
    users = pa.table({"user": ["u"]})
    api.run(
        session, config, interactions=log, items=pa.table(items), candidates=scores, users=users
    )
    assert sorted(group[ids.index(item)] for item in published(tmp_path)["item"]) == [0, 1, 2, 3]
    figures = record_of(tmp_path)["diversity"]
    assert figures["candidates"]["ild"] < 0.001
    assert figures["reranked"]["ild"] > 0.4


def aisle_log():
    """Each of 4,000 users buys 10 times, and mostly in one of 6 aisles."""
    draw, users = np.random.default_rng(0), np.repeat(np.arange(4000), 10)
    aisles = np.where(draw.random(len(users)) < 0.7, users % 6, draw.integers(6, size=len(users)))
    items = [
        f"{aisle}-{item}"
        for aisle, item in zip(aisles, draw.integers(30, size=len(users)), strict=True)
    ]
    return pa.table({"user": users, "item": items})


def lists_of(session, log, folder, **rerank):
    config = {"candidates": {"model": "item_knn"}, "rerank": rerank, "exposure": {"strength": 0}}
    api.run(session, config | {"output": {"path": str(folder)}}, interactions=log)
    return published(folder)


def test_without_a_catalogue_lists_span_more_aisles_and_are_steady(session, tmp_path):
    def aisles(lists):
        return lists["item"].str[0].groupby(lists["user"]).nunique().mean()

    log = aisle_log()
    varied = lists_of(session, log, tmp_path / "varied", relevance_weight=0.3)
    assert aisles(varied) > aisles(lists_of(None, log, tmp_path / "plain", method="none")) + 1
    log = pa.concat_tables([log, pa.table({"user": [0], "item": ["0-"]})])
    later = lists_of(None, log, tmp_path / "later", relevance_weight=0.3)
    kept = varied.merge(later, on=["user", "item"])
    assert len(kept) > 0.98 * len(varied)

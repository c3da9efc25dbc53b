"""Attributes and expressions on the catalogue, through whole jobs."""

import numpy as np
import pyarrow as pa
import pytest

from adaptdiv_spark import api
from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.rules.registry import check_rules, rules_of
from tests.shop import published, record_of

ITEMS = """\
item,parent,title,ean,margin,age,markets
a,,A,9780306406157,0.5,3,UK|DE
b,P,P small,4006381333931,2,40,"Korea, Republic of"
b,P,,4006381333931,1,3,fr;DE
c,P,P large,0071,,3,
d,,D,0072,3,,"UK,fr"
d,,D,0072,,50,
P,,The P,,0.25,,
"""


@pytest.fixture
def dataset_of(tmp_path):
    def read(session, items=None, log=("a", "b"), **rules):
        (tmp_path / "items.csv").write_text(ITEMS)
        config = {"items": {"path": str(tmp_path / "items.csv")} | (items or {}), "rules": rules}
        tables = {
            "interactions": pa.table({"user": ["u"] * len(log), "item": log}),
            "users": pa.table({"user": ["u"], "country": ["DE"]}),
        }
        with Job.of(session, config, tables) as job:
            dataset = Dataset(job, read_inputs(job))
            check_rules(dataset, job.config)
            return dataset

    return read


def named(dataset, marks):
    return "".join(dataset.item_ids.filter(marks).to_pylist())


def rule_of(dataset, name):
    return next(rule for rule in rules_of(dataset, dataset.job.config) if rule.name == name)


def test_the_rules_get_each_expression_by_item(session, dataset_of):
    dataset = dataset_of(
        session,
        eligible="ean NOT LIKE '978%'",
        boost="0.2 * margin",
        reserve=[{"where": "age < 30"}, {"where": "margin > 0"}],
        rows="all",
    )
    assert named(dataset, dataset.eligible) == "bcd"
    assert rule_of(dataset, "boost").gains[2:] == pytest.approx([0.2, 0, 0.6])
    reserves = rule_of(dataset, "reserve").reserves
    assert [named(dataset, one.members) for one in reserves] == ["c", "bd"]


def test_each_cell_of_a_matched_column_is_split_by_itself(dataset_of):
    dataset = dataset_of(None, match={"country": "markets"})
    holders = [named(dataset, row > 0) for row in rule_of(dataset, "match").holders.toarray()]
    values = (
        "de / fr / fr;de / korea / korea, republic of / republic of / uk / uk,fr / uk|de / other"
    )
    expected = ["ab", "bd", "b", "b", "b", "b", "ad", "d", "a", ""]
    assert holders == expected, values


def test_rows_that_disagree_stop_the_job_until_it_says_how_they_count(dataset_of):
    with pytest.raises(InputError, match=r"such as 'b'. Set rules.rows = \"any\""):
        dataset_of(None, eligible="age > 30")
    for rows, eligible in {"any": "bd", "all": "d"}.items():
        dataset = dataset_of(None, eligible="age > 30", rows=rows)
        assert named(dataset, dataset.eligible) == eligible


def test_today_is_as_of_on_the_clock_of_the_log():
    config = {
        "interactions": {"time": "time", "as_of": "2024-02-20", "time_zone": "Asia/Tokyo"},
        "rules": {"eligible": "launched = current_date()"},
    }
    items = pa.table({"item": ["a", "b"], "launched": ["2024-02-19", "2024-02-20"]})
    log = pa.table({"user": ["u"], "item": ["a"], "time": ["2024-01-01"]})
    with Job.of(None, config, {"interactions": log, "items": items}) as job:
        dataset = Dataset(job, read_inputs(job))
    assert named(dataset, dataset.eligible) == "b"


@pytest.mark.parametrize("serving", [True, False])
def test_segments_reach_the_batch_and_their_table_says_who_is_served(serving):
    users = pa.table({"user": list("uvwx"), "country": ["UK", " uk", "DE", None]})
    log = pa.table({"user": list("uvy"), "item": list("aab")})
    config = {"users": {"segment": "country"}}
    with Job.of(None, config, {"interactions": log, "users": users}) as job:
        dataset = Dataset(job, read_inputs(job, serving=serving))
        [block] = dataset.blocks.sum(lambda block, _: [block], None)
    segments = dataset.batch_reader(job.config)(block).segments
    assert dataset.segment_names.to_pylist() == ["de", "uk"]
    assert segments[np.argsort(block.ids.to_pylist())].tolist() == [1, 1, 0, -1, -1]
    assert set(block.ids.take(block.served()).to_pylist()) == set("uvwx" if serving else "uvy")


def test_a_product_stands_for_its_variants(session, dataset_of):
    keys = {"eligible": "ean <> '0071'", "boost": "margin", "reserve": [{"where": "item = 'c'"}]}
    dataset = dataset_of(session, {"product": "parent"}, ["b", "c", "P", "z"], **keys)
    assert dataset.titles(np.arange(dataset.items)) == ["The P", "A", "D", "z"]
    assert dataset.counts.seen.tolist() == [1, 0, 0, 1]
    assert named(dataset, dataset.eligible) == "Pad"
    assert rule_of(dataset, "boost").gains.tolist() == [1, 0.5, 3, 0]
    assert not rule_of(dataset, "reserve").reserves[0].members.any()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"boost": "sqrt(margin - 1)"}, "rules.boost"),
        ({"eligible": "markets > 1"}, r"rules.eligible.* 'markets', holds 'UK\|DE'"),
        ({"reserve": [{"where": "new"}]}, "rules.reserve.0.where.*new"),
        ({"items": {"product": "markets"}}, "puts the item 'b' in two products"),
        ({"items": {"product": "parent"}, "log": ["a", "B"]}, "it has 'B' where .* has 'b'"),
    ],
)
def test_a_catalogue_that_cannot_be_used_stops(dataset_of, keys, message):
    with pytest.raises(InputError, match=message):
        dataset_of(None, **keys)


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
        "output": {"path": str(tmp_path)},
    }
    log = pa.table({"user": list("uuvv"), "item": ["i9", "i19", "i9", "i29"]})
    scores = pa.table({"user": ["u"] * 40, "item": ids, "score": -np.arange(40.0)})
    users = pa.table({"user": ["u"]})
    tables = {"interactions": log, "items": pa.table(items), "candidates": scores, "users": users}
    assert api.run(session, config, **tables).record["diversity"]["candidates"]["ild"] < 0.001
    api.run(session, config | {"rules": {"max_per_value": {"it": 1}}}, **tables)
    assert sorted(group[ids.index(item)] for item in published(tmp_path)["item"]) == [0, 1, 2, 3]
    assert record_of(tmp_path)["diversity"]["reranked"]["ild"] > 0.4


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

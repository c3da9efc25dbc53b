import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from adaptdiv_spark import check, load_config
from adaptdiv_spark.commands.init import guessing
from adaptdiv_spark.commands.init.drafting import draft_config
from tests.shop import shop_tables, write_config, write_shop

PANDOR_FULL = (
    "source;offerId;pageViewId;offerViewId;utcDate;keywords;wasClicked;offerViewCountPerPageView;"
    "clickCountPerPageView;userId;productLemmas;productFeatures;url;pageLemmas;pageFeatures\n"
)
LOGS = {
    "pandor ratings": (
        "utcDate,userId,offerViewId,offerId,wasClicked\n"
        + "2016-10-01 10:00:00,a,1,7,False\n" * 20
        + "2016-10-01 10:00:01,b,2,8,True\n",
        {"user": "userId", "item": "offerId", "time": "utcDate", "value": "wasClicked"}
        | {"positive_weight": 5, "other_weight": 1},
    ),
    "pandor train_set": (
        "UserId,OfferId,Feedback,Timestamp\n1,7,1,1475280000\n1,8,-1,1475280001\n",
        {"user": "UserId", "item": "OfferId", "time": "Timestamp", "value": "Feedback"},
    ),
    "pandor fullData": (
        PANDOR_FULL
        + f"web;10000000007;1;2;5826113;WrappedArray(home, tv);true;3;1;{'a' * 64};x;y;u;a,b;f\n"
        + f"web;10000000008;1;3;5826114;null;false;3;1;{'b' * 64};null;null;u;null;null\n",
        {"user": "userId", "item": "offerId", "time": "utcDate", "value": "wasClicked"}
        | {"missing": ["null"]},
    ),
    "no header": (
        "1::1::5::978300760\n1::661::3::978302109\n",
        {"separator": "::", "columns": ["user", "item", "value", "time"], "positive_from": 4}
        | {"user": "user", "item": "item", "time": "time", "value": "value"},
    ),
    "events below a title": (
        "Export of May\nvisitor_id;Product ID;event\n1;7;View\n1;8;add_to_cart\n2;7;purchase\n",
        {"user": "visitor_id", "item": "Product ID", "value": "event"}
        | {"event_weights": {"add_to_cart": 3, "purchase": 5, "view": 1}},
    ),
    "counts, and days that may be months": (
        "user\tartist\tplays\tdate\n1\t7\t1\t01/02/2020\n1\t8\t120000\t03/02/2020\n",
        {"user": "user", "item": "artist", "value": "plays", "value_scale": "log"},
    ),
    "names that need quoting": (
        'who "it" is,true\nann,7\nbob,8\n',
        {"user": 'who "it" is', "item": "true"},
    ),
}


def active(keys):
    return {key.name: key.value for key in keys if key.active}


@pytest.mark.parametrize(("text", "expected"), LOGS.values(), ids=LOGS)
def test_a_draft_says_what_the_logs_columns_mean(tmp_path, text, expected):
    log = tmp_path / "log.txt"
    log.write_text(text)
    draft = tomllib.loads(draft_config(str(log)))
    assert draft["interactions"] == {"path": str(log), **expected}
    load_config(draft)


@pytest.mark.slow
@pytest.mark.parametrize("name", LOGS)
def test_a_draft_passes_check(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("log.txt").write_text(LOGS[name][0])
    draft = tomllib.loads(draft_config("log.txt"))
    profile = check(None, load_config(draft, ["rerank.method=none"]))
    assert profile["pairs"]["positive"] > 0
    assert not profile["rows"]["interactions"]["left_out"]


def test_attributes_are_the_columns_that_group_items():
    numbers = range(40)
    sample = pa.table(
        {
            "sku": [f"s{n}" for n in numbers],
            "name": [f"Film {n} ({1970 + n})" for n in numbers],
            "Main colour": ["red", "blue", "N/A", "red"] * 10,
            "styles": ["a|b", "b", "c|a", None] * 10,
            "topics": ["WrappedArray(x, y)", "WrappedArray(z)"] * 20,
            "labels": [["p", "q"], []] * 20,
            "year": [1990 + n for n in numbers],
            "price": [1.5, 2.5] * 20,
            "url": [f"https://example.org/{n}" for n in numbers],
            "shop": ["ours"] * 40,
        }
    )
    found = guessing.attribute_keys(sample, "sku", "name")
    assert {name: active(keys) for name, keys in found.items()} == {
        "decade": {"column": "name", "pattern": r"\((\d{4})\)\s*$", "bucket": 10},
        "main_colour": {"column": "Main colour", "missing": ["N/A"]},
        "styles": {"column": "styles", "separator": "|"},
        "topics": {
            "column": "topics",
            "pattern": r"^(?:WrappedArray\(|\[)(.*)[\])]$",
            "separator": ",",
        },
        "labels": {"column": "labels"},
        "year": {"column": "year", "bucket": 10},
    }


def test_init_then_check_and_no_file_is_overwritten(adaptdiv, tmp_path):
    write_shop(tmp_path)
    log, catalogue = shop_tables()
    pyarrow.parquet.write_table(log, "log.parquet")

    assert adaptdiv("init", "log.parquet", "offers.csv").status == 0
    draft = Path("adaptdiv.toml").read_text()
    again = adaptdiv("init", "log.csv")
    checked = adaptdiv("check", "adaptdiv.toml")

    assert list(tomllib.loads(draft)["attributes"]) == ["category", "brand", "keywords"]
    assert (again.status, Path("adaptdiv.toml").read_text()) == (2, draft)
    assert checked.status == 0
    assert f"Items: {len(catalogue)} in the catalogue" in checked.out
    assert "train" not in checked.err
    assert not list(Path("out").iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [(None, "does not exist"), ("user,item\n", "no rows"), ("user\n1\n", "no column for the item")],
)
def test_init_on_a_file_that_is_no_log_writes_nothing(adaptdiv, text, cause):
    if text:
        Path("log.csv").write_text(text)
    refused = adaptdiv("init", "log.csv")
    assert (refused.status, cause in refused.err) == (2, True)
    assert not Path("adaptdiv.toml").exists()


def test_the_profile_agrees_with_pandas(tmp_path):
    log, catalogue = (table.to_pandas() for table in shop_tables())
    lengths = log[log.wasClicked].groupby("userId").offerId.nunique()

    profile = check(None, write_shop(tmp_path, rerank={"min_profile": 4}))

    assert profile["users"] == {
        "total": log.userId.nunique(),
        "with_profile": len(lengths),
        "classed": (lengths >= 4).sum(),
        "median_length": lengths.median(),
        "longest": lengths.max(),
    }
    assert profile["pairs"]["positive"] == lengths.sum()
    assert profile["items"]["unseen"] == len(catalogue) - log.offerId.nunique()
    brands = profile["attributes"]["brand"]
    assert brands["values"] == catalogue.brand.nunique()
    assert max(brands["commonest"].values()) == catalogue.brand.value_counts(normalize=True).max()


def test_check_refuses_what_run_would(adaptdiv, tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path, interactions={"positive_from": 2}))
    refused = adaptdiv("check", config)
    assert (refused.status, "nothing to learn" in refused.err) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "ending", "users"), [("ml-latest-small", "csv", 671), ("ml-1m", "dat", 6_040)]
)
def test_a_draft_for_movielens_runs(adaptdiv, real_data, name, ending, users):
    files = [real_data(name) / f"{table}.{ending}" for table in ("ratings", "movies")]

    assert adaptdiv("init", *files).status == 0
    config = load_config("adaptdiv.toml")
    ran = adaptdiv("run", "adaptdiv.toml", "--set", "candidates.als.iterations=1")

    assert config.interactions.positive_from == 4
    assert [source.separator for source in config.attributes.values()] == [None, "|"]
    assert f"Served {users:,} users" in ran.out

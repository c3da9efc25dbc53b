import tomllib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest

from adaptdiv_spark import check, load_config
from adaptdiv_spark.cli import parser
from adaptdiv_spark.commands import init
from adaptdiv_spark.commands.init.catalogue import attribute_keys
from adaptdiv_spark.commands.init.log import weight_of_event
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
    "counts": (
        "user\tartist\tplays\n1\t7\t1\n1\t8\t120000\n",
        {"user": "user", "item": "artist", "value": "plays", "value_scale": "log"},
    ),
    "invoices": (
        "InvoiceNo,StockCode,Quantity,InvoiceDate,CustomerID\n7,K0,2,2021-05-01 10:00,c\n"
        "7,K1,-2,2021-05-01 10:00,c\n",
        {"user": "CustomerID", "item": "StockCode", "time": "InvoiceDate", "value": "Quantity"}
        | {"value_scale": "log"},
    ),
    "dates under an odd name": (
        "t_dat,customer_id,article_id,signup_date\n2020-06-10,c,K0,2001-01-01\n",
        {"user": "customer_id", "item": "article_id", "time": "t_dat"},
    ),
    "dates that only one format fits": (
        "user,item,when\nu,a,25/06/2020 10:00\n",
        {"user": "user", "item": "item", "time": "when", "time_format": "%d/%m/%Y %H:%M"},
    ),
    "dates in digits": (
        "user,item,time\nu,a,20240101093000\n",
        {"user": "user", "item": "item", "time": "time", "time_format": "%Y%m%d%H%M%S"},
    ),
    "two-digit years": (
        "user,item,time\nu,a,13/03/24 10:00\nu,b,17/03/24 10:00\n",
        {"user": "user", "item": "item", "time": "time", "time_format": "%d/%m/%y %H:%M"},
    ),
    "months first, over a few days": (
        "user,item,day\nu,a,3/1/2024\nu,b,3/9/2024\n",
        {"user": "user", "item": "item", "time": "day", "time_format": "%m/%d/%Y"},
    ),
    "epoch seconds under any name, the last cut off": (
        "user,item,时间戳\n" + "".join(f"u,a,17092872{n}\n" for n in range(10, 30)) + "u,b,17",
        {"user": "user", "item": "item", "time": "时间戳"},
    ),
    "a timestamp beside its date": (
        "user,item,date,t\nu,a,2024-03-01,2024-03-01 10:00\nu,b,2024-03-01,2024-03-01 11:00\n",
        {"user": "user", "item": "item", "time": "t"},
    ),
    "a user's own date beside the row's": (
        "user,item,x,y\n"
        + "".join(f"u{n % 2},i{n},201{n % 2}-01-01,2024-03-0{n + 1}\n" for n in range(6)),
        {"user": "user", "item": "item", "time": "y"},
    ),
    "typed headers": (
        "user_id:token\titem_id:token\trating:float\ttimestamp:float\n1\t3\t5\t1600000053\n",
        {"user": "user_id:token", "item": "item_id:token", "time": "timestamp:float"}
        | {"value": "rating:float", "positive_from": 4},
    ),
    "ratings beside one kind of event": (
        "ITEM_ID,USER_ID,EVENT_VALUE,EVENT_TYPE\nK0,c,10.0,watch\nK1,c,1.0,watch\n",
        {"user": "USER_ID", "item": "ITEM_ID", "value": "EVENT_VALUE", "positive_from": 8},
    ),
    "events under an odd name": (
        "user,item,what\nu,a,purchase\nu,b,order_cancelled\nu,c,thumbsDown\nu,d,order_pending\n",
        {"user": "user", "item": "item", "value": "what"}
        | {
            "event_weights": {
                "purchase": 5,
                "order_cancelled": -1,
                "thumbsdown": -1,
                "order_pending": 0,
            }
        },
    ),
    "a flag against the item": (
        "user,item,is_returned\nu,a,no\nu,b,yes\n",
        {"user": "user", "item": "item", "value": "is_returned"}
        | {"event_weights": {"no": 1, "yes": -1}},
    ),
    "a placeholder for a user": (
        "sessionId;userId;itemId\ns0;7;K0\ns1;NA;K1\n",
        {"user": "userId", "item": "itemId", "missing": ["NA"]},
    ),
}


def draft_config(*arguments):
    return init.draft_config(parser().parse_args(["init", *arguments]))


def active(keys):
    return {key.name: key.value for key in keys if key.active}


@pytest.mark.parametrize(("text", "expected"), LOGS.values(), ids=LOGS)
def test_a_draft_says_what_the_logs_columns_mean(tmp_path, text, expected):
    log = tmp_path / "log.txt"
    log.write_text(text)
    draft = tomllib.loads(draft_config(str(log)))
    assert draft["interactions"] == {"path": str(log), **expected}
    load_config(draft)


@pytest.mark.parametrize("name", LOGS)
def test_a_draft_passes_check(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("log.txt").write_text(LOGS[name][0])
    draft = tomllib.loads(draft_config("log.txt"))
    profile = check(None, load_config(draft, ["rerank.method=none"]))
    assert profile["pairs"]["positive"] > 0
    assert set(profile["rows"]["interactions"]["left_out"]) <= {"no user id"}


@pytest.mark.parametrize(
    ("text", "flag", "flags", "expected"),
    [
        (
            "100,20-04-2020,thing 0\n100,21-04-2020,thing 1\n",
            "--user",
            ["--user", 1, "--item", 3],
            {"columns": ["user", "time", "item"], "time_format": "%d-%m-%Y"},
        ),
        (
            "ann\tBook\t5\nbob\tgame\t1\n",
            "--user",
            ["--user", 1, "--item", 2],
            {"columns": ["user", "item", "value"], "positive_from": 4},
        ),
        (
            'who "it" is,true\nann,7\n',
            "--user",
            ["--user", 'who "it" is', "--item", "true"],
            {"user": 'who "it" is', "item": "true"},
        ),
        ("user,order_id,thing\nu,1,a\n", "--item", ["--item", "Thing"], {"item": "thing"}),
        ("user,sku,product_id\nu,1,a\n", "--item", ["--item", "sku"], {"item": "sku"}),
        ("user,item,note\nu,a,5\nu,b,1\n", "--value", ["--value", "note"], {"positive_from": 4}),
        ("user,item,slot\nu,a,5\nu,b,1\n", "--value", ["--value", ""], {"value": None}),
        (
            "user,item,rating,returned\nu,a,5,1\nu,b,4,0\n",
            "--value",
            ["--value", "rating"],
            {"value": "rating"},
        ),
        (
            "user,item,behavior_type\nu,a,1\nu,b,2\nv,a,4\n",
            "--weights",
            ["--weights", "1=1,4=5"],
            {"event_weights": {"1": 1, "2": 0, "4": 5}},
        ),
        (
            "user,item,date\nu,a,01/02/2020\n",
            "--time-format",
            ["--time-format", "%m/%d/%Y"],
            {"time": "date", "time_format": "%m/%d/%Y"},
        ),
        ("user,item,a,b\nu,a,2020-01-01,2024-01-01\n", "--time", ["--time", "b"], {"time": "b"}),
        ("user,item\nzoë,a\n", "--encoding", ["--encoding", "cp1252"], {"encoding": "cp1252"}),
    ],
)
def test_init_asks_where_it_cannot_know(adaptdiv, text, flag, flags, expected):
    Path("log.csv").write_text(text, "cp1252")
    refused = adaptdiv("init", "log.csv")
    assert (refused.status, flag in refused.err) == (2, True)
    assert adaptdiv("init", "log.csv", *flags).status == 0
    draft = tomllib.loads(Path("adaptdiv.toml").read_text())["interactions"]
    assert {key: draft.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("weight", "kinds"),
    [
        (5, "purchase order_placed Checkout"),
        (3, "addtocart add_to_wishlist liked thumbs_up favourite"),
        (1, "page_view clicked view_cart"),
        (0, "impression payment_failed checkout_abandoned search 3 unhide"),
        (-1, "unsave not_interested dislike returned remove_from_cart unlike refund"),
    ],
)
def test_only_plainly_positive_events_weigh_above_zero(weight, kinds):
    assert {weight_of_event(kind) for kind in kinds.split()} == {weight}


CATALOGUES = {
    "typed headers": ("item_id:token\tclass:token_seq", "{0}\tOdd {1}", {"odd", "calm", "loud"}),
    "JSON objects": ("id,genres", '{0},"[{{""id"": 1, ""name"": ""{1}""}}]"', {"calm", "loud"}),
    "Python lists": ("id,tags", "{0},\"['Odd', '{1}']\"", {"odd", "calm", "loud"}),
    "row numbers first": ("id,code,genre", "10{0},{0},{1}", {"calm", "loud"}),
    "no header, and dates": ("", "{0}|Film {0}|01-Jan-199{2}|{1}", {"calm", "loud"}),
    "arrays, and pictures": (
        "",
        '{{"item": {0}, "categories": ["Home", "{1}"], "image": ["a,b_{2}.jpg"]}}',
        {"home", "calm", "loud"},
    ),
    "a shop's HTML over many lines": (
        "Handle,Body,Vendor",
        '{0},"' + "<p style=margin:0;>Item {0}</p>\n" * 40 + '",{1}',
        {"calm", "loud"},
    ),
    "names with commas": (
        "id,Author",
        '{0},"{1}, Jo, 1947-"',
        {"calm, jo, 1947-", "loud, jo, 1947-"},
    ),
    "values with weights": ("id,genres", "{0},Odd|10{0};{1}|{0}", {"odd", "calm", "loud"}),
    "codes beside prices and stock": (
        "id,price,availability,google_product_category",
        "{0},1{2}.00 EUR,{1},60{2}",
        {"600", "601"},
    ),
    "arrays of arrays": (
        "",
        '{{"item": {0}, "categories": [["Home", "{1}"]]}}',
        {"home", "calm", "loud"},
    ),
}


def write_catalogue(header, row):
    rows = [row.format(item, ("Calm", "Loud")[item % 2], item % 2) for item in range(8)]
    name = "items.jsonl" if row.startswith("{{") else "items.txt"
    Path(name).write_text("\n".join(filter(None, [header, *rows])))
    Path("log.csv").write_text("user,item\nu,0\nu,1\nv,1\nv,2\n")
    return name


@pytest.mark.parametrize(("header", "row", "values"), CATALOGUES.values(), ids=CATALOGUES)
def test_a_drafted_attribute_has_the_catalogues_values(adaptdiv, header, row, values):
    assert adaptdiv("init", "log.csv", write_catalogue(header, row)).status == 0
    profile = check(None, "adaptdiv.toml")
    [attribute] = profile["attributes"].values()
    assert (set(attribute["commonest"]), profile["items"]["catalogue"]) == (values, 8)


@pytest.mark.parametrize(
    ("header", "row", "column", "values"),
    [
        ("id,a,b,c,all", "{0},{2},{2},{2},1", "flags", {"a", "b", "c"}),
        (*CATALOGUES["JSON objects"][:2], "names", {"calm", "loud"}),
        ("", '{{"item": {0}, "genres": [{{"name": "{1}"}}]}}', "names", {"calm", "loud"}),
    ],
)
def test_the_query_that_a_comment_suggests_works(spark, adaptdiv, header, row, column, values):
    draft = adaptdiv("init", "log.csv", write_catalogue(header, row)).out
    config = tomllib.loads(Path("adaptdiv.toml").read_text())
    config["items"] |= tomllib.loads(draft.partition("add to [items]: ")[2].splitlines()[0])
    profile = check(spark, config | {"attributes": {"it": {"column": column}}})
    assert set(profile["attributes"]["it"]["commonest"]) == values


@pytest.mark.parametrize("catalogue", [[], ["orders.csv"], ["./orders.csv"]])
def test_a_file_of_orders_gives_what_is_constant_for_an_item(adaptdiv, catalogue):
    rows = [
        f"u{user},Person {user},{'UK' if user else 'FR'},p{item},Thing {item},c{item % 3}"
        for user in range(30)
        for item in range(user % 4, 12, 2)
    ]
    header = "Customer ID,Customer Name,Country,Product ID,Product Name,Range"
    Path("orders.csv").write_text("\n".join([header, *rows]))
    assert adaptdiv("init", "orders.csv", *catalogue).status == 0
    profile = check(None, "adaptdiv.toml")
    assert {name: one["values"] for name, one in profile["attributes"].items()} == {"range": 3}
    assert (profile["engine"], profile["config"]["items"]["title"]) == ("process", "Product Name")


@pytest.mark.parametrize(
    ("header", "row", "products"),
    [
        ("sku,kind,size", "P{0}-{1},k{2},{1}", 8),
        ("sku,kind,item_group_id", "{0}{3},k{2},g{0}", 8),
        ("sku,kind,price,x,name", "{0}{3},k{2},{0}.5,g{0},Shirt {0}", 8),
        ("sku,kind", "k{2}-{0}-{1},k{2}", 24),
        ("sku,kind,name", "k{2}-{0}{3},k{2},Shirt {0}{3}", 24),
    ],
)
def test_sizes_are_found_to_be_one_product(adaptdiv, header, row, products):
    sizes = list(enumerate(["S", "M", "XL"]))
    rows = [row.format(item, size, item % 2, n) for item in range(8) for n, size in sizes]
    Path("items.csv").write_text("\n".join([header, *rows]))
    log = (f"u{user},{one.split(',')[0]}\n" for user in range(2) for one in rows)
    Path("log.csv").write_text("user,sku\n" + "".join(log))
    assert adaptdiv("init", "log.csv", "items.csv").status == 0
    profile = check(None, "adaptdiv.toml")
    assert profile["config"]["items"].get("product") != "price"
    assert (profile["items"]["catalogue"], list(profile["attributes"])) == (products, ["kind"])


@pytest.mark.parametrize(
    ("second", "shelves"),
    [("2024-03-09,buy", 3), ("2024-03-01,buy", 0), ("2024-03-09,view", 0)],
)
def test_purchases_that_repeat_on_later_days_get_shelves(tmp_path, second, shelves):
    log = tmp_path / "log.csv"
    log.write_text(f"user,item,date,event\nu,a,2024-03-01,buy\nu,a,{second}\nu,b,2024-03-01,view\n")
    assert len(load_config(tomllib.loads(draft_config(str(log)))).shelves) == shelves


def test_init_names_the_columns_that_it_passed_over(adaptdiv):
    Path("log.csv").write_text("order,user,item,shop\n1,u,a,x\n")
    assert "# Passed over: order, shop" in adaptdiv("init", "log.csv").out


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
    found = attribute_keys(sample, "sku", "name")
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

    assert adaptdiv("init", *files, *(["--encoding", "latin-1"] * (name == "ml-1m"))).status == 0
    config = load_config("adaptdiv.toml")
    ran = adaptdiv("run", "adaptdiv.toml", "--set", "candidates.als.iterations=1")

    assert config.interactions.positive_from == 4
    assert [source.separator for source in config.attributes.values()] == [None, "|"]
    assert f"Served {users:,} users" in ran.out

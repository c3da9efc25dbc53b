"""Each form of a file gives the clean file's rows, or a message that names the cause and a key."""

import gzip
import json
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest

from adaptdiv_spark import InputError, check, load_config
from adaptdiv_spark.dataset.catalogue import read_catalogue
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.engine.spark.session import is_connect
from adaptdiv_spark.io import file_scan
from adaptdiv_spark.io.storage import ArrowStorage
from adaptdiv_spark.io.tables import Table
from tests.reading.conftest import write

HEADER = ["user", "item", "stars", "at"]
ROWS = [
    ["ann", "007", "4.5", "1700000000"],
    ["ann", "b", "2", "1700000060"],
    ["zoë", "b", "5", "1700086400"],
]
EXPECTED = [(user, item, float(stars), float(at)) for user, item, stars, at in ROWS]
KEYS = {"value": "stars", "value_scale": "linear", "time": "at"}


def text(rows=(HEADER, *ROWS), separator=",", end="\n"):
    return "".join(separator.join(row) + end for row in rows)


def with_column(place, cells):
    return [
        HEADER,
        *([*row[:place], cell, *row[place + 1 :]] for row, cell in zip(ROWS, cells, strict=True)),
    ]


@pytest.fixture
def read_log(session, tmp_path, monkeypatch):
    """The log's (user, item, weight, time) rows, sorted. `read_log.tally` has its counts."""
    monkeypatch.chdir(tmp_path)

    def rows(block, _):
        log, ids = block.log, block.ids
        times = [None] * len(log.rows.items) if log.rows.times is None else log.rows.times
        named = ids.take(log.rows.owners).to_pylist(), log.item_ids.take(log.rows.items).to_pylist()
        return list(zip(*named, log.rows.values, times, strict=True))

    def read(files, keys=KEYS, **more):
        write(files)
        log = {"path": next(iter(files), "").split("/")[0], **keys, **more}
        with Job(session, load_config({"interactions": log, "rerank": {"method": "none"}})) as job:
            found = sorted(read_inputs(job, finish=lambda block: block).blocks.sum(rows, None))
            read.tally = job.tallies["interactions"]
        return found

    return read


CLEAN = text()
JSON_LINES = "".join(json.dumps(dict(zip(HEADER, row, strict=True))) + "\n" for row in EXPECTED)
TYPED = pa.table(
    {
        "USER": pa.array([row[0] for row in ROWS]).dictionary_encode(),
        "item": pa.array([row[1] for row in ROWS], pa.large_string()),
        "stars": [row[2] for row in EXPECTED],
        "at": [datetime.fromtimestamp(row[3], UTC) for row in EXPECTED],
    }
)
NOTED = text([[*HEADER, "note"], *([*row, '"one\ntwo, ""three""\n"'] for row in ROWS)])
SAME = {
    "comma": {"log.csv": CLEAN},
    "semicolon and decimal commas": {"log.csv": text(separator=";").replace("4.5", "4,5")},
    "tab": {"log.tsv": text(separator="\t")},
    "double colon": {"log.dat": text(separator="::")},
    "BOM and CRLF": {"log.csv": "\ufeff" + text(end="\r\n")},
    "CR and no last line end": {"log.csv": text(end="\r")[:-1]},
    "all quoted, with tabs": {
        "log.tsv": text([[f'"{c}"' for c in row] for row in [HEADER, *ROWS]], "\t")
    },
    "spaces around fields": {"log.csv": text(separator=" , ")},
    "quoted line breaks": {"log.csv": NOTED},
    "an opening quote with tabs": {
        "log.tsv": text([["note", *HEADER], *(['"Weird', *row] for row in ROWS)], "\t")
    },
    "empty rows": {"log.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n,\n")},
    "empty trailing fields": {"log.csv": text([HEADER, *([*row, "", ""] for row in ROWS)])},
    "a title above the header": {"log.csv": "Ratings by user, March\n\n" + CLEAN},
    "header in another case": {"log.csv": text([[name.upper() for name in HEADER], *ROWS])},
    "joined files": {"log.csv": text([HEADER, ROWS[0], HEADER, *ROWS[1:]])},
    "epoch milliseconds": {"log.csv": text(with_column(3, [row[3] + "000" for row in ROWS]))},
    "ISO times": {
        "log.csv": text(
            with_column(
                3, ["2023-11-14T22:13:20Z", "2023-11-14 23:14:20+01:00", "2023-11-15 22:13:20"]
            )
        )
    },
    "gzip": {"log.csv.gz": gzip.compress(CLEAN.encode())},
    "glob letters in the name": {"log [1].csv": CLEAN},
    "JSON Lines": {"log.jsonl": JSON_LINES},
    "Parquet": {"log.parquet": TYPED},
    "files whose columns differ in order": {
        "log/a.csv": text([HEADER, ROWS[0]]),
        "log/b.csv": text([row[::-1] for row in [HEADER, *ROWS[1:]]]),
        "log/_SUCCESS": "",
    },
    "partitioned text": {
        f"log/user={user}/part.csv": text(
            [row[1:] for row in [HEADER, *ROWS] if row[0] in ("user", user)]
        )
        for user in ("ann", "zoë")
    },
    "partitioned Parquet": {
        "log/item=007/part.parquet": TYPED.drop_columns("item").slice(0, 1),
        "log/item=b/part.parquet": TYPED.drop_columns("item").slice(1),
    },
}
WITH_A_KEY = {
    "no header": ({"log.dat": text(ROWS, "::")}, "columns", HEADER),
    "Windows-1252": ({"log.csv": CLEAN.encode("cp1252")}, "encoding", "cp1252"),
    "UTF-16": ({"log.txt": text(separator="\t").encode("utf-16")}, "encoding", "utf-16"),
    "day and month": (
        {
            "log.csv": text(
                with_column(
                    3, ["14/11/2023 22:13:20", "14/11/2023 22:14:20", "15/11/2023 22:13:20"]
                )
            )
        },
        "time_format",
        "%d/%m/%Y %H:%M:%S",
    ),
    "a comma before three digits": ({"log.csv": CLEAN.replace("4.5", '"4,500"')}, "decimal", ","),
    "a stray quote": (
        {
            "log.csv": text(
                [[*HEADER, "note"], [*ROWS[0], '"open'], *([*row, "x"] for row in ROWS[1:])]
            )
        },
        "quoted",
        False,
    ),
    "a short row": ({"log.csv": CLEAN + "bob,b\n"}, "malformed_share", 0.25),
    "a long row": ({"log.csv": CLEAN + "bob,b,1,2,3\n"}, "malformed_share", 0.25),
    "a word for a number": ({"log.csv": CLEAN + "bob,b,many,2\n"}, "malformed_share", 0.25),
    "broken JSON": ({"log.jsonl": JSON_LINES + '{"user": \n'}, "malformed_share", 0.25),
}


@pytest.mark.parametrize("form", SAME)
def test_the_form_gives_the_clean_rows(read_log, form):
    assert read_log(SAME[form]) == EXPECTED


@pytest.mark.parametrize("form", WITH_A_KEY)
def test_the_form_is_refused_until_its_key_is_set(read_log, form):
    files, key, value = WITH_A_KEY[form]
    with pytest.raises(InputError, match=f"(?s){next(iter(files))}.*interactions.{key}"):
        read_log(files)
    assert read_log(files, **{key: value}) == EXPECTED


@pytest.mark.parametrize(
    "form",
    [
        "BOM and CRLF",
        "quoted line breaks",
        "gzip",
        "Parquet",
        "partitioned text",
        "glob letters in the name",
    ],
)
@pytest.mark.parametrize("large", [False, True])
def test_a_file_system_that_only_spark_reaches_gives_the_same(
    read_log, spark, remote_root, tmp_path, monkeypatch, form, large
):
    if large:
        monkeypatch.setattr(file_scan, "LARGEST_SMALL_FILE", 0)
    write({remote_root / tmp_path.name / name: content for name, content in SAME[form].items()})
    top = next(iter(SAME[form])).split("/")[0]
    assert_read_through_hadoop(read_log, spark, f"viewfs://remote/data/{tmp_path.name}/{top}")


def assert_read_through_hadoop(read_log, spark, path):
    if not is_connect(spark):
        assert read_log({}, path=path) == EXPECTED
    else:
        with pytest.raises(InputError, match="viewfs: paths need a classic Spark session"):
            read_log({}, path=path)


@pytest.mark.parametrize("remote", [False, True])
def test_a_file_split_inside_quotes_is_read_again_whole(
    read_log, spark, remote_root, monkeypatch, remote
):
    note = '"' + "fake,row,1,2,x\n" * 400 + '"'
    write({remote_root / "long.csv": text([[*HEADER, "note"], *([*row, note] for row in ROWS)])})
    monkeypatch.setattr(file_scan, "_SMALLEST_SPLIT_BYTES", 1)
    monkeypatch.setattr(file_scan, "LARGEST_SMALL_FILE", 0)
    spark.conf.set("spark.sql.files.maxPartitionBytes", 8000)
    try:
        if remote:
            assert_read_through_hadoop(read_log, spark, "viewfs://remote/data/long.csv")
        else:
            assert read_log({}, path=f"{remote_root}/long.csv") == EXPECTED
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")


def test_a_bad_byte_far_into_a_file_is_refused(read_log):
    with pytest.raises(InputError, match="not UTF-8.*interactions.encoding"):
        read_log({"log.csv": text([HEADER, *ROWS * 5000]).encode() + b"zo\xeb,b,1,1\n"})


@pytest.mark.parametrize("name", ["log.csv.gz", "log.parquet"])
def test_a_truncated_file_is_refused(read_log, name):
    write(
        {"log.csv.gz": gzip.compress(text([HEADER, *ROWS * 50_000]).encode()), "log.parquet": TYPED}
    )
    with pytest.raises(InputError, match=name):
        read_log({name: Path(name).read_bytes()[:-100]})


@pytest.mark.parametrize(("yes", "no"), [("true", "FALSE"), ("1", "0"), ("1", "-1"), ("Yes", "no")])
def test_flags(read_log, yes, no):
    found = read_log({"log.csv": f"user,item,hit\nu,a,{yes}\nu,b,{no}\n"}, {"value": "hit"})
    assert found == [("u", "a", 1, None), ("u", "b", 0, None)]


def test_one_zero_and_minus_one_together_are_no_flag(read_log):
    with pytest.raises(InputError, match="not a flag.*-1, 0, 1"):
        read_log({"log.csv": "user,item,vote\nu,a,1\nu,b,0\nu,c,-1\n"}, {"value": "vote"})


def test_kinds_of_event_and_play_counts(read_log):
    log = {"log.csv": "user,item,event,plays\nu,a,view,1\nu,b, Purchase,100000\n"}
    events = {"value": "event", "event_weights": {"view": 1, "purchase": 8}}
    assert [row[2] for row in read_log(log, events)] == [1, 8]
    with pytest.raises(InputError, match="(?s)event_weights.*Purchase"):
        read_log(log, events, event_weights={"view": 1})
    counts = read_log(log, {"value": "plays", "value_scale": "log"})
    assert [row[2] for row in counts] == pytest.approx([0.693147, 11.512935])


def test_a_query_unpacks_arrays_of_impressions(spark, read_log):
    log = {"log.jsonl": '{"user": 7, "shown": ["a", "b"], "clicked": ["b"]}\n'}
    query = (
        "SELECT user, item, array_contains(clicked, item) AS hit "
        "FROM source LATERAL VIEW explode(shown) AS item WHERE item != '{}'"
    )
    assert read_log(log, {"value": "hit"}, query=query) == [
        ("7", "a", 0, None),
        ("7", "b", 1, None),
    ]


def test_a_query_hides_no_malformed_row(spark, read_log):
    log, query = (
        {"log.csv": CLEAN + "bob\n"},
        "WITH kept AS (SELECT * FROM source) SELECT * FROM kept;",
    )
    with pytest.raises(InputError, match="(?s)malformed.*bob"):
        read_log(log, query=query)
    assert read_log(log, query=query, malformed_share=0.3) == EXPECTED
    assert read_log.tally.left_out == {"malformed": 1}


def test_a_backfill_sees_only_its_window(read_log):
    assert (
        read_log({"log.csv": CLEAN}, as_of="2023-11-15T22:13:20", window_days=0.9999)
        == EXPECTED[1:2]
    )
    assert read_log.tally.left_out == {"before the window": 1, "after as_of": 1}


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (
            "utcDate,userId,offerViewId,offerId,wasClicked\n5826113,u,v,12345678901,true\n",
            {"value": "wasClicked", "time": "utcDate"},
        ),
        (
            "UserId,OfferId,Feedback,Timestamp\nu,12345678901,1,5826113\n",
            {"value": "Feedback", "time": "Timestamp"},
        ),
        (
            "source;offerId;utcDate;keywords;wasClicked;userId;url\n"
            "web;12345678901;5826113;WrappedArray(home, garden);true;u;null\n"
            "web;12345678901;5826113;null;false;null;null\n",
            {"value": "wasClicked", "time": "utcDate", "missing": ["null"]},
        ),
    ],
)
def test_the_three_layouts_of_pandor(read_log, content, keys):
    found = read_log({"log.anonymous": content}, keys, user="userId", item="offerId")
    assert found == [("u", "12345678901", 1, 5826113)]


@pytest.mark.parametrize(
    ("cells", "keys", "expected"),
    [
        (
            ["Drama| comedy", "COMEDY |", "n/a"],
            {"separator": "|", "missing": ["N/A"]},
            ["comedy drama", "comedy", ""],
        ),
        ([["Drama", None], None, ["a", "A"]], {}, ["drama", "", "a"]),
        (
            ["2001 (1968)", "Up (2009)", "?"],
            {"pattern": r"\((\d{4})\)", "bucket": 10},
            ["1960", "2000", ""],
        ),
        ([0.3, float("nan"), -0.05], {"bucket": 0.1}, ["0.3", "", "-0.1"]),
        (
            ["WrappedArray(a, b)", "null", "WrappedArray()"],
            {"pattern": r"\((.*)\)", "separator": ","},
            ["a b", "", ""],
        ),
    ],
)
def test_attribute_values(tmp_path, cells, keys, expected):
    write({tmp_path / "items.parquet": pa.table({"item": [0, 1, 2], "a.b `c`": cells})})
    config = {
        "interactions": {},
        "items": {"path": str(tmp_path / "items.parquet")},
        "attributes": {"a": {"column": "a.b `c`", **keys}},
    }
    with Job(None, load_config(config)) as job:
        pairs = read_catalogue(job).attributes["a"]
    holds, values = pairs.matrix(pa.array(["0", "1", "2"]))
    assert [" ".join(values.take(row.indices).to_pylist()) for row in holds] == expected


@pytest.mark.parametrize("name", ["log.csv", "log.csv.gz"])
def test_rows_are_estimated_closely(tmp_path, name):
    """A wrong estimate can mean reading twice. The first lines are shorter, as ids count up."""
    lines = (f"{user},{user * 7919 % 1000003},5\n" for user in range(900_000))
    content = "".join(lines).encode()
    (tmp_path / name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    estimate = file_scan.FileScan.of(
        ArrowStorage(), "log", Table(path=str(tmp_path / name)), []
    ).rows
    assert estimate == pytest.approx(900_000, rel=0.05)


def test_only_the_columns_in_use_of_a_pandas_frame_are_converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"user": ["u", None, "v"], "item": [7, 7, 8], "junk": [1, "a", object()]})
    config = {"candidates": {"model": "popularity"}, "rerank": {"method": "none"}}
    for log in (
        frame,
        frame.set_index("user"),
        frame.astype({"user": "category", "item": "Int64"}),
    ):
        rows = check(None, config, interactions=log)["rows"]["interactions"]
        assert rows == {"read": 3, "kept": 2, "left_out": {"no user id": 1}}
    with pytest.raises(InputError, match="DataFrame for interactions.*'junk'"):
        check(None, config | {"interactions": {"user": "junk"}}, interactions=frame)

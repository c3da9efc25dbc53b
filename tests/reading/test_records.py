import json
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from pydantic import ValidationError

from adaptdiv_spark.io.records import LogReader, Reader, undone_kinds
from adaptdiv_spark.io.tables import CandidateTable, Interactions
from adaptdiv_spark.io.tally import Tally
from tests.reading.conftest import write

ALWAYS = (-np.inf, np.inf)


def read(reader, **columns):
    rows, tally = len(next(iter(columns.values()))), Tally()
    raw = pa.table({"user": ["u"] * rows, "item": ["a"] * rows} | columns)
    return reader(raw, tally).to_pydict(), tally


def log_reader(window=ALWAYS, needs_times=False, minus_one_dislikes=True, **keys):
    table = Interactions(**keys)
    return LogReader("log", "log", table, None, needs_times, window, minus_one_dislikes, now=1000)


def test_every_row_is_kept_or_left_out_for_its_first_fault():
    faults = {
        "user": {"u": None, "007": None, "": "no user id", "NA": "no user id", "a\nb": "malformed"},
        "item": {"a": None, "7": None, "8": None, None: "no item id"},
        "time": {"100": None, "2000": None, None: "no time", "soon": "malformed"}
        | {"5": "before the window", "9000": "after as_of"},
        "value": {"1": None, "no": None, "-1": None, None: "no value", "inf": "malformed"},
    }
    reader = log_reader((10, 5000), time="time", value="value", missing=["NA"])
    chance = random.Random(3)
    for _ in range(150):
        rows = chance.randrange(1, 30)
        columns = {role: chance.choices(list(cells), k=rows) for role, cells in faults.items()}
        reasons = Counter(
            next(filter(None, (faults[role][columns[role][row]] for role in faults)), None)
            for row in range(rows)
        )
        records, tally = read(reader, **{k: pa.array(v, pa.string()) for k, v in columns.items()})
        assert (tally.rows, tally.kept) == (rows, len(records["user"]))
        assert tally.kept == reasons.pop(None, 0)
        assert tally.left_out == reasons


def test_rows_from_the_future_are_left_out_unless_a_time_zone_explains_them():
    reader = log_reader(time="time")
    _, tally = read(reader, time=[500, None, 1010, 5000, 9000, 90_000])
    assert tally.left_out == {"in the future": 1}
    assert (tally.kept, tally.latest, tally.record()["future"]) == (5, 1010, 2)
    assert read(reader, time=[5000])[1].latest is None


@pytest.mark.parametrize(
    ("keys", "values", "weights", "disliked"),
    [
        ({"other_weight": 0.5}, ["1", "-1"], [1, 0], [False, True]),
        ({"other_weight": -2}, ["1", "0"], [1, -2], [False, False]),
        ({"other_weight": 0.5, "minus_one_dislikes": False}, ["1", "-1"], [1, 0.5], [False, False]),
        ({"value_scale": "linear"}, ["3", "-3"], [3, -3], [False, True]),
        ({"positive_from": -5}, ["-4", "-6"], [1, 0], [False, True]),
        ({"event_weights": {"seen": 0, "hid": -2}}, ["seen", "Hid"], [0, -2], [False, True]),
    ],
)
def test_what_is_a_dislike(keys, values, weights, disliked):
    records, _ = read(log_reader(value="value", **keys), value=values)
    assert (records["value"], records["disliked"]) == (weights, disliked)


@pytest.mark.parametrize(
    ("added", "removed"),
    [
        ("add_to_cart", "remove_from_cart"),
        ("cart", "remove_from_cart"),
        ("wishlist_add", "wishlist_remove"),
        ("Product Added", "Product Removed"),
        ("like", "unlike"),
    ],
)
def test_a_kind_of_event_undoes_the_one_that_it_is_named_after(added, removed):
    weights = {"view": 1, added: 3, removed: -1, "dislike": -1, "unsubscribe": -1}
    assert undone_kinds(Interactions(value="event", event_weights=weights)) == {removed: added}


@pytest.mark.parametrize("key", ["positive_weight", "other_weight"])
def test_weights_that_event_weights_would_override_are_refused(key):
    with pytest.raises(ValidationError, match=key):
        Interactions(value="event", event_weights={"view": 1}, **{key: 2})


@pytest.mark.parametrize("sign", [1, -1])
def test_masked_scores_are_left_out(sign):
    reader = Reader("scores", "file", CandidateTable(lower_is_better=sign < 0), None)
    scores = sign * np.array([0.5, -3.4028235e38, -np.inf, -1.79e308, -2, 3.4e38, np.nan])
    records, tally = read(reader, score=scores)
    assert records["value"] == [0.5, -2]
    assert tally.left_out == {"masked score": 3, "malformed": 2}


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_every_row_of_a_folder_is_accounted_for(run, ending):
    chance = random.Random(5)
    cells = {"user": [*"uvwxy", None], "item": ["10", "11", "12", None], "hit": [*"1110x", None]}
    rows = [{name: chance.choice(own) for name, own in cells.items()} for _ in range(400)]
    for part in range(4):
        some = rows[part::4]
        lines = [",".join(cell or "" for cell in row.values()) for row in some]
        forms = {
            "csv": "\n".join(["user,item,hit", *lines]),
            "jsonl": "\n".join(map(json.dumps, some)),
            "parquet": pa.Table.from_pylist(some),
        }
        write({f"log/{part}.{ending}": forms[ending]})

    def reason(user, item, hit):
        faults = {"no user id": not user, "no item id": not item, "no value": not hit}
        return next((why for why, has in faults.items() if has), "malformed" * (hit == "x"))

    reasons = Counter(reason(**row) for row in rows)
    done = run({}, interactions={"path": "log", "value": "hit", "malformed_share": 0.5})
    assert done.rows["interactions"] == {"read": 400, "kept": reasons.pop(""), "left_out": reasons}

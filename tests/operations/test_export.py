import csv
import json
import os
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from adaptdiv_spark import InputError, api, export
from adaptdiv_spark.io.listing import data_files
from adaptdiv_spark.io.storage import ArrowStorage, whole_file
from adaptdiv_spark.workflows import export as exporting
from tests.engine.test_storage import s3  # noqa: F401
from tests.operations.test_runs import PART, add_run
from tests.shop import published, shop_tables, write_config, write_shop

ENDINGS = [".jsonl", ".parquet", ".csv"]
ONE_LIST = {"user": 1, "items": [2], "arm": "a"}
AWKWARD = [
    "=1+1",
    "+1",
    "-1",
    "@a",
    " =b",
    "\t=c",
    "\r",
    "'",
    "'=d",
    "a;=e",
    '"',
    "\\n",
    "é\n\x01",
    ",",
]


def read(path):
    """Each row as in JSON lines. From CSV, all is text and an absent title is empty."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return list(map(json.loads, file))
        header, *lines = csv.reader(file)
    rows = []
    for line in lines:
        assert not any(cell.lstrip().startswith(("=", "+", "-", "@")) for cell in line)
        row = {name: cell.removeprefix("'") for name, cell in zip(header, line, strict=True)}
        items = [row[name] for name in header if name.startswith("item_") and row[name]]
        titles = [row[name] for name in header if name.startswith("title_")][: len(items)]
        rows.append({name: row[name] for name in header if "_" not in name} | {"items": items})
        rows[-1] |= {"titles": titles} if titles else {}
    return rows


def publish_rows(output, lists, cuts=()):
    """A run with these lists, in files that are cut at the given rows."""
    rows = pa.Table.from_pylist(
        [
            {"user": one["user"], "item": item, "rank": rank, "arm": one["arm"]}
            for one in lists
            for rank, item in enumerate(one["items"], 1)
        ]
    )
    folder = output / "runs" / add_run(output, 1)
    for number, (first, last) in enumerate(zip([0, *cuts], [*cuts, len(rows)], strict=True)):
        pq.write_table(rows[first:last], folder / PART.replace("00000", f"{number:05}"))
    record = json.loads((folder / "run.json").read_text())
    record["parts"] = {part.name: part.stat().st_size for part in folder.glob("*/part-*")}
    (folder / "run.json").write_text(json.dumps(record))
    return {"interactions": {}, "output": {"path": str(output)}}


def test_a_row_has_a_users_published_list_and_its_titles(session, tmp_path):
    config = write_shop(tmp_path)
    api.run(None, config)
    catalogue = shop_tables()[1].to_pydict()
    titles = dict(zip(map(str, catalogue["offerId"]), catalogue["title"], strict=True))
    expected = [
        {"user": user, "items": items, "titles": [titles[item] for item in items]}
        for user, items in published(tmp_path / "out").groupby("user")["item"].agg(list).items()
    ]
    for ending in ENDINGS:
        path = tmp_path / "new folder" / f"lists{ending}"
        assert export(session, config, path, titles=True) == len(expected)
        assert sorted(read(path), key=lambda row: row["user"]) == expected


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("seed", range(4))
def test_any_text_comes_back_however_the_rows_are_cut(tmp_path, monkeypatch, ending, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(exporting, "_ROWS_A_BATCH", [1, 3, 16, 1000][seed])
    titles = dict(zip(AWKWARD[2:], chance.sample([*AWKWARD, None], 12), strict=True))
    absent, lists = "" if ending == ".csv" else None, []
    for user in AWKWARD:
        items, arm = chance.sample(AWKWARD, chance.randint(1, 6)), chance.choice(AWKWARD)
        named = [titles.get(item) or absent for item in items]
        lists.append({"user": user, "items": items, "titles": named, "arm": arm})
    config = publish_rows(tmp_path, lists, sorted(chance.choices(range(15), k=3)))
    catalogue = pa.table({"item": list(titles), "title": list(titles.values())})

    path = tmp_path / f"lists{ending}"
    export(None, config | {"items": {}}, path, items=catalogue, titles=True)

    assert read(path) == lists


def test_integer_ids_stay_numbers_unless_json_would_round_them(adaptdiv, tmp_path):
    lists = [{"user": -1, "items": [2**62, 3], "arm": "a"}, {"user": 2, "items": [3], "arm": "b"}]
    config = write_config(tmp_path, publish_rows(tmp_path, lists))
    for ending in ENDINGS:
        assert adaptdiv("export", config, f"lists{ending}").status == 0
    assert read(tmp_path / "lists.parquet") == lists
    as_text = [one | {"items": list(map(str, one["items"]))} for one in lists]
    assert read(tmp_path / "lists.jsonl") == as_text
    expected = f'user,item_1,item_2,arm\n-1,{2**62},3,"a"\n2,3,,"b"\n'
    assert (tmp_path / "lists.csv").read_text() == expected


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_failure_half_way_leaves_the_earlier_file(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(exporting, "_ROWS_A_BATCH", 4)
    lists = [{"user": user, "items": [1, 2], "arm": "a"} for user in (1, 2, 3, 4, 4, 5, 6, 7)]
    config, path = publish_rows(tmp_path / "out", lists), tmp_path / f"lists{ending}"
    path.write_text("earlier")
    with pytest.raises(InputError, match="no longer in the order"):
        export(None, config, path)
    assert path.read_text() == "earlier"
    assert {file.name for file in tmp_path.iterdir()} == {"out", path.name}


def test_what_cannot_be_exported_is_refused(publish_to, tmp_path):
    config = write_shop(tmp_path)
    with pytest.raises(InputError, match="no published run"):
        export(None, config, tmp_path / "lists.csv")
    run = publish_to(tmp_path / "out")
    for path, cause in [
        ("lists.xlsx", "End its name"),
        ("log.csv", "would overwrite"),
        ("out/../log.csv", "would overwrite"),
        (f"{run.lists}/more.parquet", "would overwrite"),
        ("out/LATEST/lists.csv", "Cannot use"),
    ]:
        with pytest.raises(InputError, match=cause):
            export(None, config, tmp_path / path)
    with pytest.raises(InputError, match="Set items.title"):
        export(None, config, tmp_path / "a.csv", items=pa.table({"offerId": ["1"]}), titles=True)
    min(Path(run.lists).glob("part-*")).unlink()
    with pytest.raises(InputError, match="is damaged"):
        export(None, config, tmp_path / "lists.csv")
    assert not (tmp_path / "lists.csv").exists()


def test_no_input_is_overwritten_by_another_name_and_a_file_keeps_its_mode(tmp_path):
    disk, config = tmp_path / "disk", publish_rows(tmp_path / "out", [ONE_LIST])
    (disk / "days").mkdir(parents=True)
    (log := disk / "log.csv").write_text("user,item")
    (tmp_path / "mounted").symlink_to(disk)
    (disk / "days" / "monday.csv").symlink_to(log)
    for read_as, written_as in [
        ("mounted/log.csv", "disk/log.csv"),
        ("disk/log.csv", "mounted/log.csv"),
        ("mounted/{log,more}.csv", "disk/more.csv"),
        ("mounted/d*", "disk/days/new.csv"),
        ("disk/days", "disk/log.csv"),
    ]:
        table = {"path": f"file://{tmp_path / read_as}"}
        for keys in ({"interactions": table}, {"shelves": {"a": {"rules": {"blocked": table}}}}):
            with pytest.raises(InputError, match="would overwrite"):
                export(None, config | keys, tmp_path / written_as)
    assert log.read_text() == "user,item"
    log.chmod(0o600)
    assert export(None, config, log) == 1
    assert log.stat().st_mode & 0o777 == 0o600


def test_a_users_shelves_are_in_one_row_with_the_catalogues_columns(tmp_path):
    log = pa.table({"user": [1, 1, 2, 3, 4, 4], "item": list("abbcbd")})
    items = {"item": list("abcd"), "url": ["/a", None, "/c", "/d"], "price": [1.5, 2, 3, np.nan]}
    again = {"candidates": {"among": "history"}, "rerank": {"count": 2}}
    config = {
        "candidates": {"model": "popularity"},
        "rerank": {"method": "none", "count": 1},
        "shelves": {"again": again, "new": {}},
        "experiment": {
            "name": "x",
            "arms": {"a": {"share": 0.5}, "b": {"share": 0.5, "shelves": {}}},
        },
        "output": {"path": str(tmp_path / "out")},
    }
    run = api.run(None, config, interactions=log, items=pa.table(items))
    urls, prices = (dict(zip("abcd", items[key], strict=True)) for key in ("url", "price"))
    expected = []
    for user, own in pq.read_table(run.lists).to_pandas().groupby("user", sort=False):
        expected.append({"user": user, "arm": own["arm"].iloc[0]})
        for shelf, prefix in {"again": "again_", "new": "new_", "": ""}.items():
            listed = own["item"][own["shelf"] == shelf].tolist()
            expected[-1] |= {
                f"{prefix}items": listed,
                f"{prefix}url": [urls[item] for item in listed],
                f"{prefix}price": [None if item == "d" else prices[item] for item in listed],
            }
    assert {row["arm"] for row in expected} == {"a", "b"}

    for path in (tmp_path / f"lists{ending}" for ending in ENDINGS):
        keys = config | {"interactions": {}}
        assert export(None, keys, path, items=pa.table(items), columns=["url", "price"]) == 4
    assert read(tmp_path / "lists.jsonl") == read(tmp_path / "lists.parquet") == expected
    with (tmp_path / "lists.csv").open() as file:
        for row, own in zip(csv.DictReader(file), expected, strict=True):
            assert [row["again_item_1"], row["again_item_2"]] == [*own["again_items"], "", ""][:2]
            assert (row["arm"], row["url_1"]) == (own["arm"], [*own["url"], ""][0] or "")


def test_lists_on_any_file_system_go_to_any_other(publish_to, finished, place, tmp_path):
    publish_to(place.path)
    config = finished.config | {"output": {"path": place.path}}
    export(place.session, config, f"{place.path}/lists.jsonl")
    export(place.session, config, tmp_path / "lists.parquet")
    rows = read(place.folder / "lists.jsonl")
    assert rows == read(tmp_path / "lists.parquet")
    expected = published(place.folder).groupby("user")["item"].agg(list).to_dict()
    assert {row["user"]: row["items"] for row in rows} == expected


@pytest.mark.slow
def test_on_s3_an_export_is_whole_and_a_password_stays_secret(s3, adaptdiv, tmp_path):  # noqa: F811
    secret = f":{os.environ['AWS_SECRET_ACCESS_KEY']}@"
    storage, out = ArrowStorage(), f"s3://{os.environ['AWS_ACCESS_KEY_ID']}{secret}shop/out"
    config = write_config(tmp_path, write_shop(tmp_path, output={"path": out, "keep_runs": 2}))
    commands = [["run"], ["train"], ["recommend"], ["recommend"], ["rollback"]]
    commands += [["export", f"{out}/lists.csv", "--titles"], ["export", "lists.csv", "--titles"]]

    results = [adaptdiv(name, config, *others) for name, *others in commands]

    assert [result.status for result in results] == [0] * len(commands)
    assert storage.read(f"{out}/lists.csv") == (tmp_path / "lists.csv").read_bytes()
    with pytest.raises(KeyboardInterrupt), whole_file(storage, f"{out}/lists.csv") as file:  # noqa: PT012
        file.write(b"user\n")
        raise KeyboardInterrupt
    assert storage.read(f"{out}/lists.csv") == (tmp_path / "lists.csv").read_bytes()
    assert storage.names(out) == ["LATEST", "lists.csv", "models", "runs"]
    results.append(adaptdiv("rollback", config, "--to", "absent"))
    assert not any(secret in result.out + result.err for result in results)
    files = [file.entry for file in data_files(storage, f"{out}/runs")]
    assert len({file.path.removeprefix(f"{out}/runs/").split("/")[0] for file in files}) == 2
    assert not any(secret.encode() in storage.read(file.path) for file in files)

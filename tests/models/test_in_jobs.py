"""Models inside whole jobs: the default, your own, saved and damaged, and on changing logs."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import adaptdiv_spark
from adaptdiv_spark.candidates.settings import recorded_keys
from adaptdiv_spark.config import load_config
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.models.saving import TrainedModel, read_model, write_model
from adaptdiv_spark.testing.model_contract import ITEMS, ModelContract, click_data
from tests.shop import published, record_of, shop_tables, write_config, write_shop

OWN = "own_model:Rarity"
LOG = {"interactions": {"path": "log.csv"}}


def lists_of(adaptdiv, folder, config, command="run"):
    done = adaptdiv(command, write_config(folder, config))
    assert done.status == 0, done.err
    return published(folder / "out")


@pytest.mark.parametrize(
    "keys", [{"als": {}}, {"als": {"iterations": 10}}, {"model": "graph", "blend": {"factors": 8}}]
)
def test_a_table_for_a_model_that_is_not_used_is_refused(keys):
    table = list(keys)[-1]
    with pytest.raises(InputError, match=f'no effect.*set candidates.model = "{table}"'):
        load_config(LOG | {"candidates": keys})
    assert load_config(LOG | {"candidates": keys | {"model": table}}).candidates.model == table
    assert load_config(LOG | {"candidates": keys, "evaluate": {"models": [table]}})


def test_the_config_of_a_record_is_valid():
    config = load_config(LOG | {"candidates": {"blend": {"factors": 8}}})
    again = load_config(config.model_dump(mode="json", exclude_none=True)).candidates
    assert (again.model, again.trainer.first_stage.factors) == ("ranked", 8)
    released = {"model": "als", "als": {"trainer": "auto"}, "ease": {"regularization": 5}}
    assert (
        load_config(LOG | {"candidates": recorded_keys(released)}).candidates.als.trainer
        == "blocks"
    )


def test_the_default_model_gives_the_same_lists_on_every_engine(session, adaptdiv, tmp_path):
    config = write_shop(tmp_path, candidates={"model": "ranked", "blend": {"iterations": 2}})
    lists = lists_of(adaptdiv, tmp_path, config)
    assert (lists["source"] == "model").mean() > 0.7
    assert lists.equals(lists_of(adaptdiv, tmp_path, config | {"engine": "process"}))


class TestOwnModel(ModelContract):
    model, settings = OWN, {"power": 2}


def test_your_own_model_trains_and_serves_again_from_its_files(session, adaptdiv, tmp_path):
    file = str(Path(__file__).with_name("own_model.py"))
    if session and "connect" in type(session).__module__:
        session.addArtifacts(file, pyfile=True)
    elif session:
        session.sparkContext.addPyFile(file)
    candidates = {"model": OWN, "settings": {"power": -1}, "exclude": "none"}
    config = write_shop(tmp_path, candidates=candidates, rerank={"method": "none"})
    lists = lists_of(adaptdiv, tmp_path, config | {"exposure": {"strength": 0}})
    rows = shop_tables()[0].to_pandas().drop_duplicates(["userId", "offerId"])
    firsts = lists.query("rank == 1 and source == 'model'")["item"].astype(str)
    assert set(firsts) == {rows["offerId"].value_counts().index[0]}
    again = lists_of(adaptdiv, tmp_path, config | {"exposure": {"strength": 0}}, "recommend")
    assert again.equals(lists)
    assert OWN in json.dumps(record_of(tmp_path / "out"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model": "no_such_module:Name"}, "cannot import no_such_module:Name.*PYTHONPATH"),
        ({"model": "own_model:RarityModel"}, "not a subclass of .*Trainer"),
        ({"model": OWN, "settings": {"powr": 2}}, "the settings of own_model:Rarity: powr"),
        ({"model": "als", "settings": {"factors": 2}}, r"use \[candidates.als\]"),
    ],
)
def test_a_faulty_name_or_setting_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_config(LOG | {"candidates": keys})


def save(name, folder):
    folder.mkdir()
    ids = pa.array([f"{item:02}" for item in range(ITEMS)])
    write_model(TrainedModel(name, {}, ids, getattr(Trainers(), name).fit(click_data())), folder)
    return folder


def test_a_saved_model_imports_nothing(tmp_path, monkeypatch):
    folder = save("popularity", tmp_path / "model")
    (tmp_path / "unnamed_model.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    manifest = json.loads((folder / "model.json").read_text())
    (folder / "model.json").write_text(json.dumps(manifest | {"model": "unnamed_model:Name"}))
    with pytest.raises(InputError, match="only a config may name code"):
        read_model(folder, "it")
    assert "unnamed_model" not in sys.modules


@pytest.mark.parametrize("name", ["ranked", "als", "ease", "soft_margin", "popularity", "random"])
def test_every_damaged_array_and_file_is_refused(name, tmp_path):
    whole, folder = save(name, tmp_path / "whole"), tmp_path / "damaged"

    def refused(file, write):
        shutil.copytree(whole, folder, dirs_exist_ok=True)
        write(folder / file)
        with pytest.raises(InputError, match="it is not a whole saved model.*Train again"):
            read_model(folder, "it")

    arrays = dict(np.load(whole / "arrays.npz"))
    for key, array in arrays.items():
        changes = [
            array[:-1],
            array[None],
            array.astype(np.float16 if array.dtype == bool else bool),
        ]
        if array.dtype.kind == "f" and array.size:
            changes.append(array * np.nan)
        if key in ("starts", "neighbours", "step_starts", "step_targets"):
            changes.append(array + 10**6)
        for changed in changes:
            damaged = arrays | {key: changed}
            refused("arrays.npz", lambda path, damaged=damaged: np.savez(path, **damaged))
    for file in ("arrays.npz", "items.json", "model.json"):
        data = (whole / file).read_bytes()
        for damaged in (b"", data[: len(data) // 2], b"[]", b'{"format": 1}', b'["b", "a"]'):
            refused(file, lambda path, damaged=damaged: path.write_bytes(damaged))


@pytest.mark.parametrize("model", ["ranked", "als", "rank_als", "ease"])
def test_one_huge_count_leaves_the_other_users_their_tastes(model, adaptdiv, tmp_path):
    random = np.random.default_rng(0)
    rows = [
        f"u{user},{item},{random.integers(1, 6)}"
        for user in range(120)
        for item in user % 2 + 2 * random.choice(20, 7, replace=False)
    ]
    huge = ["u0,28,9223372036854775807", "u1,3,9e29", "u1,3,9e29"]
    (tmp_path / "log.csv").write_text("\n".join(["user,item,count", *huge, *rows]))
    config = {
        "interactions": {"path": "log.csv", "value": "count", "value_scale": "linear"},
        "candidates": {"model": model} | ({model: {"factors": 4}} if "als" in model else {}),
        "rerank": {"method": "none", "count": 3},
        "output": {"path": "out"},
    }
    lists = lists_of(adaptdiv, tmp_path, config)
    assert np.isfinite(lists["score"]).all()
    assert np.mean(lists["user"].str[1:].astype(int) % 2 == lists["item"].astype(int) % 2) > 0.9


@pytest.mark.parametrize("model", ["ranked", "blend", "als", "rank_als", "bpr_slim", "random"])
def test_a_row_for_a_new_item_moves_few_slots(model):
    log = shop_tables(4000)[0].select(["userId", "offerId", "utcDate"])
    # The id sorts first, so every other item gets a new number.
    more = pa.concat_tables([log, log.slice(0, 1).set_column(1, "offerId", pa.array(["0"]))])
    config = {
        "interactions": {"user": "userId", "item": "offerId", "time": "utcDate"},
        "candidates": {"model": model, "count": 10}
        | ({model: {"epochs": 2}} if model == "bpr_slim" else {}),
        "rerank": {"method": "none"},
        "exposure": {"strength": 0},
    }
    slots = []
    for rows in (log, more):
        with adaptdiv_spark.recommend(None, config, interactions=rows) as result:
            slots.append(
                result.lists.sort_by([("user", "ascending"), ("rank", "ascending")])["item"]
            )
    # `random` puts the new item into one list in 24, and `rank_als` holds no rare item back.
    # Among only 240 items, the new one takes a share of `bpr_slim`'s negatives that shows.
    most = {"random": 0.04, "rank_als": 0.04, "bpr_slim": 0.07}.get(model, 0.02)
    assert np.mean(np.array(slots[0]) != np.array(slots[1])) < most

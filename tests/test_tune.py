import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import evaluate, load_config, tune
from adaptdiv_spark.candidates import training
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import read_split
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import Columns, measure
from adaptdiv_spark.evaluation.picks import Setting
from adaptdiv_spark.evaluation.setting_search import SettingScorer
from adaptdiv_spark.evaluation.settings import Tune
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.exposure.solver import Solver
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from adaptdiv_spark.workflows import tune as workflow
from tests.shop import record_of, write_config, write_shop
from tests.test_evaluate import write_cut_shop

QUICK = {"step": 0.5, "methods": ["mmr"], "adaptations": ["none"], "models": []}


def test_the_pick_keeps_to_the_budget_and_its_config_runs(adaptdiv, tmp_path):
    done = adaptdiv("tune", write_config(tmp_path, write_shop(tmp_path, tune={"step": 0.25})))
    [folder] = tmp_path.glob("out/tunings/*")
    assert f"adaptdiv run {folder}/tuned.toml" in done.out
    assert not (tmp_path / "out/LATEST").exists()
    assert "validation part" in (folder / "report.html").read_text()

    record = json.loads((folder / "tuning.json").read_text())
    validation = record["validation"]
    (family, picked), *others = validation["picks"].items()
    floor = 0.95 * validation["candidates"]["ndcg"]
    own = [picked, *validation["frontiers"][family]]
    safe = [point for point in own if point["ndcg"] - 1.65 * point["standard_error"] >= floor]
    assert 1.01 * picked["ild"] >= max(point["ild"] for point in safe)
    assert picked["ndcg"] - 1.65 * picked["standard_error"] >= floor
    assert len(others) == 5

    evaluation = evaluate(None, folder / "tuned.toml").record["results"]["reranked"]
    confirmed = record["test"]["results"][family]["groups"]["with a history"]
    assert confirmed == pytest.approx(evaluation["groups"]["with a history"])
    assert adaptdiv("run", folder / "tuned.toml").status == 0
    rerank = record_of(tmp_path / "out")["config"]["rerank"]
    assert rerank["relevance_weight"] == picked["relevance_weight"]


def scored_shop(folder, probabilities):
    """A team's own scores, which leave out the log's items. Users take items as the scores say."""
    random, kinds = np.random.default_rng(0), np.arange(60) % 6
    taste = random.random((600, 60)) * np.where(kinds == random.integers(0, 6, (600, 1)), 0.6, 0.3)
    had = random.random(taste.shape) < 0.1
    tables = {"log": had, "scores": ~had, "test": ~had & (random.random(taste.shape) < taste)}
    for name, marked in tables.items():
        users, items = np.nonzero(marked)
        rows = pd.DataFrame({"user": users, "item": items, "score": taste[marked]})
        rows.to_csv(folder / f"{name}.csv", index=False)
    pd.DataFrame({"item": range(60), "kind": kinds}).to_csv(folder / "items.csv", index=False)
    file = {"path": str(folder / "scores.csv"), "probabilities": probabilities}
    return {
        "interactions": {"path": str(folder / "log.csv")},
        "items": {"path": str(folder / "items.csv")},
        "attributes": {"kind": {"column": "kind"}},
        "candidates": {"model": "file", "file": file},
        "rerank": {"max_loss": 0.1, "adaptation": "none"},
        "split": {"test_path": str(folder / "test.csv")},
        "tune": QUICK | {"step": 0.1},
        "output": {"path": str(folder / "out")},
    }


@pytest.mark.parametrize("probabilities", [False, True])
def test_own_scores_are_tuned_on_half_of_the_test_users(adaptdiv, tmp_path, probabilities):
    tuning = tune(None, scored_shop(tmp_path, probabilities))
    results, budgets = tuning.results, tuning.record["test"]["budgets"]
    assert 250 < results.sums.tested == 600 - tuning.outcome.users < 350
    shown = [results.columns.index(f"{percent}% budget") for percent in (1, 5, 10)]
    variety = [results.value("ild", column) for column in (0, *shown)]
    assert variety[0] <= variety[1] < variety[2] < variety[3] == results.value("ild", 1)
    change = results.differences("ndcg", 1)[0]
    assert -change.mean - change.margin < 0.1 * results.value("ndcg", 0)
    assert (budgets["10% budget"]["expected_loss"] is not None) == probabilities
    assert adaptdiv("run", Path(tuning.folder, "tuned.toml")).status == 0


def test_shelves_inherit_the_tuned_keys(adaptdiv, tmp_path):
    shelves = {"top": {"rerank": {"count": 3}}, "rest": {"candidates": {"model": "trending"}}}
    tuning = tune(None, write_shop(tmp_path, tune=QUICK, shelves=shelves))
    path = Path(tuning.folder, "tuned.toml")
    found = [
        (one.rerank.count, one.rerank.adaptation) for one in load_config(path).variants.values()
    ]
    assert found == [(3, "none"), (10, "none")]
    assert any("without the shelves" in note for note in tuning.record["notes"])
    assert adaptdiv("run", path).status == 0


def test_the_date_of_one_job_stays_out_of_the_tuned_config(adaptdiv, tmp_path):
    config = write_config(tmp_path, write_shop(tmp_path, tune=QUICK))
    dates = ["--as-of", "2100-01-01", "--set", "interactions.as_of=2100-01-01"]
    assert adaptdiv("tune", config, *dates, "--set", "rerank.count=5").status == 0
    [folder] = tmp_path.glob("out/tunings/*")
    tuned = load_config(folder / "tuned.toml")
    assert (tuned.interactions.as_of, tuned.rerank.count) == (None, 5)
    assert "alpha" in tuned.candidates.als.model_fields_set


def test_only_the_tuned_config_holds_a_secret(tmp_path):
    config = write_shop(tmp_path, tune=QUICK)
    path = str((tmp_path / "log.csv").rename(tmp_path / "log;token=sesame.csv"))
    config["interactions"]["path"] = path
    folder = Path(tune(None, config).folder)
    assert load_config(folder / "tuned.toml").interactions.path == path
    for name in ("tuning.json", "report.html"):
        assert "sesame" not in (folder / name).read_text()


def test_a_model_past_its_limit_is_refused_before_any_training(tmp_path):
    config = write_shop(tmp_path, tune=QUICK | {"models": ["als", "ease"]})
    rows = [(row % 999, row % 15_000, row, True) for row in range(90_000)]
    log = pd.DataFrame(rows, columns=["userId", "offerId", "utcDate", "wasClicked"])
    log.to_csv(tmp_path / "log.csv", index=False)
    del config["items"], config["attributes"]
    with Job.of(None, config, {}) as job, pytest.raises(InputError, match="past the limit"):
        workflow.tune(job)
    assert "train" not in job.seconds


def test_a_clearly_better_model_is_chosen_and_written_out(tmp_path):
    config = write_shop(tmp_path, users=900, tune=QUICK | {"models": ["popularity"]})
    config["candidates"] = {"model": "random"}
    tuning = tune(None, config)
    assert [trial.model for trial in tuning.outcome.models] == ["popularity", "random"]
    assert load_config(Path(tuning.folder, "tuned.toml")).candidates.model == "popularity"


def test_the_pick_is_confirmed_within_the_cap_and_keeps_the_spread(tmp_path):
    config = write_shop(
        tmp_path, tune=QUICK, rerank={"max_loss": 0.99}, exposure={"max_share": 0.15}
    )
    tuning = tune(None, config)
    results = tuning.results
    assert results.value("max_share", results.columns.index("popular")) > 0.2
    assert results.value("max_share", 1) <= 0.165
    assert results.value("gini_equity", 1) >= results.value("gini_equity", 0)


def test_the_test_part_has_no_say_in_the_pick(tmp_path):
    keys = {
        "step": 0.5,
        "diversity": "epc",
        "methods": ["dpp", "mmr_max"],
        "max_users": 60,
    }
    config, _, test = write_cut_shop(tmp_path, tune=keys, rerank={"max_loss": 0.8})
    before = tune(None, config)
    test.assign(wasClicked=~test["wasClicked"]).to_csv(tmp_path / "test.csv", index=False)
    after = tune(None, config)
    assert before.record["validation"] == after.record["validation"]
    assert before.results.value("precision", 0) != after.results.value("precision", 0)
    assert 40 < before.outcome.users < 80 < before.outcome.tested_users
    assert before.config.rerank.novelty_weight > 0


def test_exposure_control_is_searched_against_gini_equity(tmp_path):
    keys = {"diversity": "gini_equity", "strengths": [0, 0.5], "step": 1}
    tuning = tune(None, write_shop(tmp_path, tune=QUICK | keys, rerank={"max_loss": 0.99}))
    assert load_config(Path(tuning.folder, "tuned.toml")).exposure.strength == 0.5
    assert tuning.results.value("gini_equity", 1) > 1.2 * tuning.results.value("gini_equity", 0)


def test_the_search_scores_a_setting_as_evaluate_does(tmp_path):
    """Every row is positive here, so the sample is all users. Miscalibration is to fall."""
    config = write_shop(tmp_path, rules={"max_per_value": {"category": 1}})
    config["split"] = {"method": "user_time"}
    del config["interactions"]["value"]
    reranks = [Rerank(method=method) for method in ("mmr", "calibrated", "xquad")]
    with Job.of(None, config, {}) as job:
        dataset = read_split(job, keep_log=False, cold=False)
        plan = make_plan(dataset, training.fit(dataset, job.config), job.config)
        names = ["ndcg", "miscalibration", "gini_equity"]
        entry = Columns(plan, SettingArrays.of([*reranks, None]), "abcd")
        results = measure(dataset, [entry], names, [(n, 3) for n in range(3)]).results
        errors = [results.differences("ndcg", n)[3].margin / 1.959964 for n in range(3)]
        for name, sign in (("miscalibration", -1), ("gini_equity", 1)):
            wanted = Tune(accuracy="ndcg", diversity=name)
            score = SettingScorer(dataset, plan, wanted, Solver(dataset, plan), None)
            expected = [[results.value("ndcg", n), sign * results.value(name, n)] for n in range(3)]
            found = score([Setting(rerank, Exposure(strength=0)) for rerank in reranks])
            np.testing.assert_allclose(found, np.c_[expected, errors])

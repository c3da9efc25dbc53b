from pathlib import Path

import pytest

from adaptdiv_spark import InputError, evaluate, load_config, metrics
from tests.shop import write_shop

OUTSIDE = "tests.metrics.outside"


def shop_with(folder, *keys):
    return write_shop(folder, candidates={"model": "popularity"}, evaluate={"metrics": list(keys)})


def test_metrics_from_outside_are_measured_and_explained(session, tmp_path):
    evaluation = evaluate(session, shop_with(tmp_path, f"{OUTSIDE}:length", f"{OUTSIDE}:SLOTS"))
    found = evaluation.metrics["reranked"]
    assert (found[f"{OUTSIDE}:length"], found[f"{OUTSIDE}:SLOTS"]) == (10, 3000)
    assert "The items in a list." in Path(evaluation.folder, "report.html").read_text()


def test_one_entry_makes_evaluate_report_a_metric(tmp_path, monkeypatch):
    first = metrics.Metric("Has a first item", "", lambda batch: batch.lists[..., 0] >= 0)
    monkeypatch.setitem(metrics.METRICS, "has_first", first)
    assert evaluate(None, shop_with(tmp_path)).metrics["reranked"]["has_first"] == 1


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("no_such_package:length", "cannot be imported"),
        (f"{OUTSIDE}:absent", "cannot be imported"),
        (f"{OUTSIDE}:Metric", "is no metric"),
        (f"{OUTSIDE}:one_number", "one number for each user and list"),
    ],
)
def test_a_wrong_metric_is_refused(tmp_path, key, said):
    with pytest.raises(InputError, match=said):
        evaluate(None, shop_with(tmp_path, key))


def test_loading_a_config_imports_nothing(tmp_path):
    assert load_config(shop_with(tmp_path, "no_such_package:length")).evaluate.metrics

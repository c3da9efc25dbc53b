"""What reports, consoles and notebooks show."""

import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from adaptdiv_spark import evaluate, recommend, run
from adaptdiv_spark.metrics import METRICS
from adaptdiv_spark.report.runs import run_overview
from adaptdiv_spark.report.sections import exposure_chart
from adaptdiv_spark.report.verdicts import decision
from adaptdiv_spark.report.wording import Change
from tests.shop import shop_tables, write_config, write_shop

HOSTILE = '</td><script>alert("1")</script>\x1b[2J'
QUICK = {"model": "item_knn"}


class Parsed(HTMLParser):
    """The tags of a page, and its text without the style."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.pieces = set(), set(), []
        self.feed(html)
        self.text = " ".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, text):
        self.pieces += [text] * (self.lasttag != "style")


def page_of(result):
    return Parsed(Path(result.folder, "report.html").read_text("utf-8"))


def hostile_shop(folder):
    config = write_shop(folder, candidates=QUICK)
    offers = pd.read_csv(folder / "offers.csv", dtype=str)
    offers.assign(title=HOSTILE, brand=offers["brand"] + HOSTILE).to_csv(
        folder / "offers.csv", index=False
    )
    config["attributes"][HOSTILE] = config["attributes"].pop("category")
    return config


@pytest.mark.parametrize("job", [run, evaluate])
def test_a_report_is_one_file_and_keeps_text_as_text(tmp_path, job):
    result = job(None, hostile_shop(tmp_path))
    page, log = page_of(result), shop_tables()[0]
    assert '</td><script>alert("1")</script>\\x1b[2J' in page.text
    for parsed in (page, Parsed(result._repr_html_())):
        assert not parsed.tags & {"script", "link", "img", "iframe"}
        assert not parsed.attributes & {"src", "href"}
        assert not re.search(
            r"\bnan\b|\bNone\b|\d[aAbB]+\b",
            parsed.text.replace(result.record["id"], "").replace("x1b", ""),
        )
        assert METRICS["ild"].meaning in parsed.text
    assert f" {len(log):,} " in page.text
    assert len(repr(result)) < 200


@pytest.mark.parametrize("command", ["check", "run", "evaluate"])
def test_no_escape_code_reaches_the_console(adaptdiv, tmp_path, command):
    done = adaptdiv(command, write_config(tmp_path, hostile_shop(tmp_path)))
    assert done.status == 0
    assert "\x1b" not in done.out + done.err


@pytest.mark.parametrize("job", [run, evaluate])
def test_users_are_named_only_on_request(tmp_path, job):
    users = set(shop_tables()[0]["userId"].to_pylist())
    for asked in (False, True):
        config = write_shop(tmp_path, candidates=QUICK, output={"report_user_ids": asked})
        html = Path(job(None, config).folder, "report.html").read_text("utf-8")
        assert any(user in html for user in users) == asked


def test_a_runs_report_has_its_lists_figures_and_claims_no_cost(tmp_path):
    config = write_shop(tmp_path, candidates=QUICK)
    plain = config | {"rerank": {"method": "none"}, "exposure": {"strength": 0}}
    before, after = (pd.read_parquet(run(None, one).lists) for one in (plain, config))
    result = run(None, config)
    text, sets = (
        page_of(result).text,
        [one.groupby("user")["item"].agg(set) for one in (before, after)],
    )
    assert f"{np.mean(sets[0] != sets[1]):.0%} of lists got at least one other item" in text
    assert "What it cost Not known" in text
    top = shop_tables()[1].to_pandas().set_index("offerId").loc[after["item"].astype(str).mode()[0]]
    assert f"{top['title']} {top['category'].lower()} · {top['brand'].lower()}" in text
    assert len(re.findall(r"\d{4}-\d\d-\d\d \d\d:\d\d", text)) == 3


def test_narrow_and_varied_users_stand_side_by_side(tmp_path):
    config = write_shop(tmp_path, candidates=QUICK, split={"method": "user_time"})
    config["attributes"] = {"category": {"column": "category"}}
    evaluation = evaluate(None, config)
    reranked, users = evaluation.record["results"]["reranked"], evaluation.record["users"]
    stated = {}
    for taste, quadrants in (("narrow", (1, 3)), ("varied", (2, 4))):
        groups = [name for n in quadrants if (name := f"category: quadrant {n}") in users]
        ilds = [reranked["groups"][name]["ild"] for name in groups]
        stated[taste] = np.average(ilds, weights=[users[name] for name in groups])
    assert reranked["variety_by_taste"]["category"] == pytest.approx(stated)
    shown = f"after re-ranking {stated['narrow']:.4f} {stated['varied']:.4f}"
    assert shown in page_of(evaluation).text


@pytest.mark.parametrize(
    ("budget", "said"),
    [
        ({"expected_loss": 0.049}, "more varied, and are expected to be 4.9% less accurate"),
        ({"expected_loss": None}, "Not known"),
        ({"narrowed": {"coverage": 0.97}}, "narrowed the catalogue: catalogue shown -3.0%"),
    ],
)
def test_a_runs_verdict_states_its_cost_and_any_narrowing(budget, said):
    record = {
        "users": {"served": 9, "popular": 0, "short": 0, "without_list": 0},
        "diversity": {"candidates": {"ild": 0.5}, "reranked": {"ild": 0.6}},
        "budget": {"max_loss": 0.05, "expected_loss": 0.05, "narrowed": {}} | budget,
    }
    assert said in str(run_overview(record)[0])


def test_evaluate_measures_the_lists_of_a_run_and_details_each_model(tmp_path):
    log = shop_tables()[0].to_pandas()
    config = write_shop(
        tmp_path,
        exposure={"max_share": 0.35},
        rules={"reserve": [{"where": "category = 'Drone'", "count": 1}]},
        split={"test_path": str(tmp_path / "test.csv")},
        evaluate={"models": ["popularity", "item_knn"]},
    )
    early, late = log[:4000], log[4000:]
    early.to_csv(tmp_path / "log.csv", index=False)
    late[late["userId"].isin(early["userId"])].to_csv(tmp_path / "test.csv", index=False)
    evaluation = evaluate(None, config)
    for column, model in ((1, "popularity"), (3, "item_knn")):
        with recommend(None, config | {"candidates": {"model": model, "count": 40}}) as result:
            assert (evaluation.results.sums.exposure[column] == result.totals.exposure[1]).all()
    text = page_of(evaluation).text
    assert [text.count(words) for words in ("Model: ", "What it cost", "Sample user 1")] == [2] * 3


@pytest.mark.parametrize(
    ("variety", "accuracy", "users", "said", "tone"),
    [
        (0.6, 0.105, 99, "and 5.0% more accurate. Yes", "good"),
        (0.6, 0.099, 99, "no clear change in accuracy. Yes. Any loss is within", "good"),
        (0.6, 0.094, 99, "and 6.0% less accurate. Yes. The loss is in line", "good"),
        (0.6, 0.092, 99, "Only to a share of users first", "mixed"),
        (0.6, 0.085, 99, "and 15.0% less accurate. Not as it is", "bad"),
        (0.6, 0.105, 5, "so few users cannot show", "mixed"),
        (0.505, 0.09, 99, "no clear gain in variety within a list, and costs accuracy", "bad"),
        (0.505, 0.1, 99, "no clear gain", ""),
    ],
)
def test_the_verdict_follows_the_intervals(variety, accuracy, users, said, tone):
    gain = Change("ild", METRICS["ild"], 0.5, variety, 0.01)
    cost = Change("precision", METRICS["precision"], 0.1, accuracy, 0.0035)
    headline, advice, found = decision(users, gain, cost, 0.05)
    assert (said in f"{headline} {advice}", found) == (True, tone)


def test_the_exposure_curve_is_the_sorted_counts():
    counts = np.random.default_rng(0).zipf(1.5, 500) % 50
    [series] = exposure_chart(counts[None]).series
    descending = np.sort(counts[counts > 0])[::-1]
    assert (np.interp(np.arange(len(descending)) + 1, series.x, series.y) == descending).all()


def test_the_demo_shows_repetitive_lists_becoming_varied(adaptdiv):
    shown = adaptdiv("demo").out
    repeats = np.array(re.findall(r"category (\d+) → (\d+)", shown), int)
    assert len(repeats) == 2
    assert (repeats[:, 0] - repeats[:, 1] >= 2).all()
    assert "synthetic" in shown
    assert "Worse" not in shown

"""Every valid pair of config keys runs in every command, or is refused before any training.

A config takes as many of the settings below as are valid together, so a few cover all the pairs.
"""

import itertools
import random

import pandas as pd
import pytest

from adaptdiv_spark import InputError, load_config
from tests.shop import published, write_config, write_shop

HALVES = "experiment={name='e', arms={a={share=0.5}, b={share=0.5, %s}}}"
SETTINGS = [
    *(f"candidates.model={name}" for name in ("ranked", "als", "graph", "trending", "popularity")),
    "candidates={model='file', file={path='scores.csv'}}",
    "candidates={model='file', file={path='scores.csv', probabilities=true}}",
    "candidates.count=12",
    "candidates.exclude=none",
    "candidates.among=history",
    "candidates.half_life_days=5",
    "candidates.half_life_items=5",
    "interactions.window_days=9000",
    "interactions.repeats=last",
    "interactions.time_zone=Asia/Tokyo",
    "interactions.other_weight=-0.1",
    "items.product=product",
    "users.path=users.csv",
    "users.segment=market",
    "attributes.vector.embedding=true",
    "attributes.keywords.clusters=4",
    *(f"rerank.method={name}" for name in ("none", "xquad", "dpp", "calibrated")),
    *(f"rerank.fill={name}" for name in ("none", "popular")),
    "rerank.adaptation=fuzzy",
    "rerank.count=3",
    "rerank.relevance_weight=0.6",
    "rerank.max_loss=0.02",
    "rerank.novelty_weight=0.2",
    "rerank.length_discount=0.5",
    "rerank.scaling=none",
    "exposure.strength=0",
    "exposure.strength=0.5",
    "exposure.max_share=0.9",
    "rules.eligible=price > 2",
    "rules.boost=price / 100",
    "rules.match={market='markets'}",
    "rules.max_per_value={category=2}",
    "rules.blocked.path=blocked.csv",
    "rules.reserve=[{where='price > 15', ranks=[2]}]",
    "fatigue.runs=2",
    "fatigue.shown={path='shown.csv', time='time'}",
    "shelves={again={candidates={among='history'}}, other={rules={eligible='price > 5'}}}",
    "shelves={mine={rerank={count=2}}, hot={candidates={model='trending'}}}",
    HALVES % "rerank={method='none'}",
    HALVES % "candidates={model='file', file={path='scores.csv'}}, shelves={}",
    *(f"split.method={name}" for name in ("time", "user_time", "random")),
    "evaluate.models=['graph', 'popularity']",
    "evaluate.cutoffs=[2]",
    "output.profiles=true",
    "output.keep_runs=1",
    "gates.max_list_change=1",
]
COMMANDS = ["check", "train", "run", "recommend", "explain", "export", "rollback"]
COMMANDS += ["similar", "evaluate", "tune", "readout"]


def write_tables(folder):
    config = write_shop(folder, users=150, items=120)
    log, offers = pd.read_csv(folder / "log.csv"), pd.read_csv(folder / "offers.csv")
    numbers = offers.index.to_series()
    offers = offers.assign(price=numbers % 20, markets=["a|b", "a", "b"] * 40)
    offers.assign(product=numbers.clip(upper=100)).to_csv(folder / "offers.csv", index=False)
    users = pd.DataFrame({"user": log["userId"].unique()}).assign(market=["a", "b"] * 75)
    users.to_csv(folder / "users.csv", index=False)
    pairs = users[["user"]].merge(pd.DataFrame({"item": offers["offerId"]}), how="cross")
    scores = pairs.sample(frac=0.3, random_state=0)
    scores["score"] = [(number * 0.618) % 1 / 4 for number in range(len(scores))]
    scores.to_csv(folder / "scores.csv", index=False)
    pairs.sample(200, random_state=1).to_csv(folder / "blocked.csv", index=False)
    shown = pairs.sample(400, random_state=2).assign(time=log["utcDate"].median())
    shown.to_csv(folder / "shown.csv", index=False)
    return config | {"candidates": {}, "tune": {"step": 0.5}}


def key_of(setting):
    return setting.partition("=")[0]


def in_order(settings):
    """A whole table comes before its keys, which it would else replace."""
    return sorted(settings, key=lambda setting: "." in key_of(setting))


def is_valid(base, settings):
    keys = [key_of(setting).replace("candidates.model", "candidates") for setting in settings]
    if len(set(keys)) < len(keys) or {"shelves", "evaluate.models"} <= set(keys):
        return False
    try:
        for own in load_config(base, in_order(settings)).variants.values():
            own.rerank.check_budget(own.candidates.gives_probabilities)
    except InputError:
        return False
    return True


def covering(base):
    """Yields lists of settings, until every valid pair has been in one of them."""
    draws = random.Random(0)
    pairs = [set(pair) for pair in itertools.combinations(SETTINGS, 2)]
    draws.shuffle(pairs)
    while pairs:
        chosen, refused = sorted(pairs.pop()), set()
        if not is_valid(base, chosen):
            continue
        for pair in pairs:
            more = sorted(pair - set(chosen))
            if len(more) == 1 and not refused & pair:
                if is_valid(base, chosen + more):
                    chosen += more
                else:
                    refused.update(more)
        pairs = [pair for pair in pairs if not pair <= set(chosen)]
        yield in_order(chosen)


def try_every_command(adaptdiv, config, settings, output):
    """The number of commands that ran. A traceback fails the test by itself."""
    settings = [*settings, "interactions.as_of=2016-10-28"]
    options = [word for one in [*settings, f"output.path={output}"] for word in ("--set", one)]
    statuses = {}
    for command in COMMANDS:
        words = {"export": ["lists.jsonl"]}.get(command, [])
        if command == "explain":
            words = ["--user", "nobody" if statuses["run"] else published(output)["user"][0]]
        later = ["--as-of", "2016-11-01"] * (command == "readout")
        done = adaptdiv(command, config, *words, *options, *later)
        statuses[command] = done.status
        is_refused_early = done.status == 2 and "train: done" not in done.err
        assert done.status == 0 or is_refused_early, (command, settings, done.err)
        if command in ("run", "explain", "export"):
            assert done.status == statuses["check"], (command, settings, done.err)
    return list(statuses.values()).count(0)


@pytest.mark.parametrize("configs", [1, pytest.param(None, marks=pytest.mark.slow)])
def test_a_valid_pair_runs_or_is_refused_before_training(adaptdiv, tmp_path, configs):
    base = write_tables(tmp_path)
    config = write_config(tmp_path, base)
    ran = [
        try_every_command(adaptdiv, config, settings, f"out-{number}")
        for number, settings in enumerate(itertools.islice(covering(base), configs))
    ]
    assert sum(ran) > len(ran) * len(COMMANDS) / 2

"""Follows each guide from top to bottom, as a reader would."""

import os
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from tests.shop import published

GUIDES = Path(__file__).parents[1] / "docs" / "guides"


@pytest.fixture
def follow(adaptdiv):
    def follow(name):
        """What each command last printed, and the variables that the Python blocks left."""
        text, printed, variables = (GUIDES / name).read_text("utf-8"), {}, {}
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if language == "toml":
                with Path("adaptdiv.toml").open("a") as config:
                    config.write(f"\n{block}")
            elif language == "python":
                exec(block, variables)
            for program, *words in map(shlex.split, block.splitlines() * (language == "sh")):
                if program == "cd":
                    os.chdir(*words)
                else:
                    done = adaptdiv(*words)
                    assert done.status == 0, f"{words}\n{done.err}"
                    printed[words[0]] = done.out
        for target in re.findall(r"\]\(([\w./-]+)\)", text):
            assert (GUIDES / target).exists()
        return printed, variables

    return follow


@pytest.mark.slow
def test_the_shop(follow):
    printed, _ = follow("shop.md")
    lists, products = published("out"), pd.read_csv("products.csv")
    shelves = lists.groupby("arm")["shelf"].agg(set).to_dict()
    assert shelves == {"control": {""}, "shelves": {"buy_it_again", "new_for_you", "trending"}}
    assert not lists.duplicated(["user", "item"]).any()
    assert set(lists["item"]) <= set(products.query("stock > 0")["parent_sku"])
    assert "https://shop.example/P" in Path("page.jsonl").read_text()
    assert "No arm clearly beats control" in printed["readout"]


@pytest.mark.slow
def test_the_news_site(follow):
    printed, variables = follow("news.md")
    assert "trending" in printed["evaluate"]
    lists, clicks = variables["lists"], pd.read_csv("clicks.csv")
    assert lists["user"].nunique() == len(pd.read_csv("readers.csv"))
    first_read = lists["item"].astype(int).map(clicks.groupby("article")["time"].min())
    assert (first_read > "2025-03-09").mean() > 0.8  # the model was trained on 12 March


def test_the_team_with_its_own_ranker(follow):
    _, variables = follow("own-ranker.md")
    lists, scores, own = published("out"), variables["scores"], variables["own"]
    best = scores.groupby("user")["p"].nlargest(10).sum()
    for found in (lists, variables["lists"]):
        assert 1 - found["score"].sum() / best == pytest.approx(0.03, abs=0.003)
    online = variables["reranker"].rerank(own["item"], own["p"], variables["liked"], user="user7")
    batch = lists.query("user == 'user7'").sort_values("rank")["item"]
    assert list(map(str, online)) == list(map(str, batch))

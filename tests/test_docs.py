"""The examples of the docstrings and of the manual, run as a reader would run them."""

import contextlib
import doctest
import importlib
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pandas as pd
import pytest
import tomlkit

import adaptdiv_spark
from adaptdiv_spark.commands.demo import write_example
from adaptdiv_spark.config import load_config
from adaptdiv_spark.section import laid_over
from tests.shop import latest_run, published

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
]
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for file in sorted(ROOT.glob("adaptdiv_spark/**/*.py"))
    if ">>> " in file.read_text("utf-8")
]
RUN_ELSEWHERE = ("package", "readout")
"""Each needs more than the demo has: see test_cluster.py and test_readout.py."""


def blocks_of(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
    return [text for language, text in found if language in languages]


def pages_with(*languages):
    pages = [page for page in PAGES if blocks_of(page, *languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture(scope="module")
def demo_files(tmp_path_factory):
    """A tenth of the demo's users, also under the names that the manual uses for a reader's own."""
    with contextlib.chdir(tmp_path_factory.mktemp("demo")):
        config = write_example(Path("adaptdiv-demo"))
        log = pd.read_csv("adaptdiv-demo/log.csv", dtype=str)
        log = log[log["userId"].isin(log["userId"].unique()[::10])]
        for name in ("adaptdiv-demo/log.csv", "ratings.csv"):
            log.to_csv(name, index=False)
        offers = pd.read_csv("adaptdiv-demo/offers.csv").assign(url="u", image="i")
        for name in ("adaptdiv-demo/offers.csv", "movies.csv"):
            offers.to_csv(name, index=False)
        log[["userId"]].head(1).set_axis(["user"], axis=1).to_csv("erase.csv", index=False)
        own = tomllib.loads(config.read_text()) | {"output": {"path": "out"}}
        Path("shop.toml").write_text(tomlkit.dumps(own))
        return Path.cwd()


@pytest.fixture
def demo(demo_files, tmp_path, monkeypatch):
    shutil.copytree(demo_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return "adaptdiv-demo/demo.toml"


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_examples_of_docstrings_run(demo, module):
    names = {"adaptdiv": adaptdiv_spark, "config": str(demo)}
    found = doctest.testmod(
        importlib.import_module(module), extraglobs=names, optionflags=doctest.ELLIPSIS
    )
    assert (found.failed, found.attempted > 0) == (0, True)


@pages_with("sh", "")
def test_the_commands_run(demo, adaptdiv, page):
    lines = [line for text in blocks_of(page, "sh", "") for line in text.splitlines()]
    commands = [line for line in lines if re.match(r"adaptdiv [a-z]+ [^[]*$", line)]
    for _ in range(2 * bool(commands)):
        assert adaptdiv("run", "shop.toml").status == 0
    for line in commands:
        name, *words = shlex.split(line, comments=True)[1:]
        if name in RUN_ELSEWHERE:
            continue
        if name != "init" and not Path("adaptdiv.toml").exists():
            shutil.copy("shop.toml", "adaptdiv.toml")
        if "--similar" in words:
            assert adaptdiv("similar", "shop.toml").status == 0
        own = latest_run("out")
        stand_ins = {
            "CONFIG": "shop.toml",
            "ID": published("out")["user"][0] if name == "explain" else own.name,
            "PATH": own / "recommendations",
            "out/tunings/<id>/tuned.toml": max(
                Path("out").glob("tunings/*/tuned.toml"), default=""
            ),
        }
        extra = ["--set", "tune.step=0.5"] * (name == "tune")
        if "--lists" in words:  # the lists must come from a model that has not seen the test part
            extra = ["--set", "split.test_path=later.csv"]
            later = published("out").query("rank == 1").assign(wasClicked=True, utcDate=15 * 10**8)
            later.rename(columns={"user": "userId", "item": "offerId"}).to_csv("later.csv")
        done = adaptdiv(name, *(stand_ins.get(word, word) for word in words), *extra)
        assert done.status == 0, f"{line}\n{done.err}"


def test_the_python_examples_run(demo, capsys):
    adaptdiv_spark.run(None, "shop.toml")
    exec("\n".join(blocks_of(ROOT / "docs/python.md", "python")), {})
    assert "rank" in capsys.readouterr().out


@pages_with("toml")
def test_the_configs_are_valid(page, monkeypatch):
    """An example shows only some sections, so it is laid over a config that has the others."""
    monkeypatch.syspath_prepend(ROOT / "tests/models")  # the manual's own model
    others = {
        "interactions": {"path": "log.csv", "time": "time", "value": "value"},
        "items": {"path": "items.csv"},
        "users": {"path": "users.csv"},
        "attributes": {"brand": {"column": "brand"}},
    }
    for text in blocks_of(page, "toml"):
        assert load_config(laid_over(others, tomllib.loads(text))).variants


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")
    ):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.+)", linked.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings
            ]

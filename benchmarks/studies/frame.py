"""What every study does: take arguments, open a job on a config of conf/, time, print Markdown."""

import argparse
import logging
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from adaptdiv_spark.config import load_config
from adaptdiv_spark.dataset.job import Job

CONF = Path(__file__).parents[2] / "conf"


def parser_for(purpose, data=True):
    """Also sends progress to standard error."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("adaptdiv").setLevel(logging.INFO)
    parser = argparse.ArgumentParser(description=purpose)
    if data:
        parser.add_argument("data", type=Path, help="the folder that holds ml-1m/ and the others")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    return parser


OWN_SETTINGS = [
    "candidates.als.factors=32",
    "candidates.als.regularization=0.1",
    "candidates.als.alpha=1",
    "rerank.fill=popular",
    "exposure.strength=0",
    "tune.accuracy=precision",
    "tune.max_settings=1800",
]
"""Those of the reproductions, whatever the defaults are."""


def movielens_config(data):
    """With directors and actors where their file is present."""
    has_cast = (data / "ml-1m/movies_extrainfos.dat").exists()
    return "movielens-1m-cast" if has_cast else "movielens-1m"


@contextmanager
def job_of(name, data, overrides=(), **sections):
    """A job on conf/<name>.toml, whose data/ is the given folder."""
    text = (CONF / f"{name}.toml").read_text().replace('"data/', f'"{Path(data).as_posix()}/')
    tree = tomllib.loads(text) | sections
    tree["candidates"] = {"model": "als"} | tree.get("candidates", {})
    config = load_config(tree, [*OWN_SETTINGS, *overrides])
    with Job(None, config) as job:
        yield job


def cpu_seconds():
    """Of this process, the JVM and its Python workers."""
    own, total = psutil.Process(), 0.0
    for process in [own, *own.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def print_markdown(title, header, rows):
    lines = [header, ["---"] * len(header), *rows]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    print(f"\n{title}\n\n{table}", flush=True)

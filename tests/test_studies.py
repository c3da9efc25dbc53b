import numpy as np
import pytest

from adaptdiv_spark import load_config
from benchmarks.studies import defaults, di_noia, pandor
from benchmarks.studies.frame import job_of, movielens_config
from tests.shop import write_shop


def write_movielens(folder):
    """A synthetic log in the layout of GroupLens's own files, which have no cast."""
    random, genres = np.random.default_rng(0), np.array(["Drama", "Comedy", "War", "Horror"])
    folder.mkdir()
    movies = (
        f"{n}::Cité {n} ({1950 + n % 50})::{'|'.join(genres[random.random(4) < 0.4]) or 'Drama'}\n"
        for n in range(60)
    )
    (folder / "movies.dat").write_text("".join(movies), "latin-1")
    ratings = (
        f"{user}::{movie}::{random.integers(1, 6)}::{978_300_000 + random.integers(9)}\n"
        for user in range(80)
        for movie in random.permutation(60)[: 15 + user % 20]
    )
    (folder / "ratings.dat").write_text("".join(ratings))


def test_the_di_noia_study_runs_on_grouplens_files(tmp_path, capsys):
    write_movielens(tmp_path / "ml-1m")
    overrides = ["tune.step=0.25", "candidates.als.iterations=1"]
    with job_of(movielens_config(tmp_path), tmp_path, overrides) as job:
        di_noia.study(job)
    printed = capsys.readouterr().out
    assert "Attributes: genre, decade." in printed
    assert printed.count("\n| xquad fuzzy |") == len(di_noia.RULES)
    matched = [line.split(" | ") for line in printed.split("At equal ILD")[1].splitlines()[4:]]
    assert matched
    assert all(abs(float(row[3]) - float(row[4])) < 0.003 for row in matched)


@pytest.mark.slow
def test_the_study_of_the_defaults_prints_its_tables(tmp_path, capsys):
    config = write_shop(tmp_path, users=100, items=80, tune={"step": 0.5, "models": []})
    del config["candidates"]
    for part in ("lists", "tune"):
        defaults.PARTS[part]({"shop": load_config(config)}, tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("| shop |") == 4
    assert printed.count("**geometric mean**") == 1


@pytest.mark.slow
def test_the_pandor_study_prints_tables_4_to_8(tmp_path, capsys):
    log = write_shop(tmp_path)["interactions"]["path"]
    quick = ["candidates.rank_als.iterations=2", "candidates.recnet.epochs=2"]
    with job_of("pandor-protocol", tmp_path, [f"interactions.path={log}", *quick]) as job:
        pandor.study(job)
    printed = capsys.readouterr().out
    assert all(f"Table {number}:" in printed for number in range(4, 9))
    assert printed.count("| rank_als |") == 3

import re
from pathlib import Path

import pytest

from adaptdiv_spark import InputError, load_config
from adaptdiv_spark.config.reference import reference

ROOT = Path(__file__).parents[1]
MINIMAL = {"interactions": {"path": "log.csv"}}


@pytest.mark.parametrize("path", sorted(ROOT.glob("conf/*.toml")), ids=lambda path: path.name)
def test_the_examples_are_valid_and_survive_the_run_record(path):
    config = load_config(path)
    assert (
        load_config(config.model_dump(mode="json", exclude_none=True)).model_dump()
        == config.model_dump()
    )


def test_the_reference_matches_the_classes_and_explains_every_key():
    assert (ROOT / "docs/config.md").read_text("utf-8") == reference()
    assert re.findall(r"^\| `(\w+)` \|[^|]*\| +[|(]", reference(), re.MULTILINE) == []


def test_overrides_are_toml_or_else_plain_text():
    overrides = ["rerank.quadrant_weights=[0, 0, 0.5, 0.5]", "output.path=s3a://b/x", "seed = 3"]
    config = load_config(MINIMAL, overrides)
    assert (config.rerank.quadrant_weights, config.output.path, config.seed) == (
        (0, 0, 0.5, 0.5),
        "s3a://b/x",
        3,
    )


@pytest.mark.parametrize(
    "override", ["interactions.user=0", "output.path=2024-05-01", "interactions.user=true"]
)
def test_an_override_of_a_text_key_stays_text(override):
    key, value = override.split("=")
    section, name = key.split(".")
    assert getattr(getattr(load_config(MINIMAL, [override]), section), name) == value


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rerank.relevance_wieght=1", "did you mean relevance_weight"),
        ("rerank.factors=8", "belongs in another section"),
        ("rerank.method=best", "'mmr'"),
        ("rerank.count=501", "500"),
        ("rerank.count=300", "raise candidates.count"),
        ("rerank.redundancy=product", "xquad"),
        ("rerank.quadrant_weights=[0, 0, 0, 0]", "above 0"),
        ("rerank.relevance_weight=nan", "finite"),
        ("candidates.count=5001", "5000"),
        ("candidates.model=svd", "als"),
        ("candidates.file.path=theirs.csv", 'model = "file"'),
        ("candidates.half_life_days=3", "interactions.time"),
        ("interactions.positive_from=4", "value column"),
        ("interactions.encoding=klingon", "cp1252"),
        ("attributes.genre.column=genres", r"\[items\]"),
        ("rules.max_per_value.brand=2", r"\[attributes.brand\]"),
        ("interactions.path.deeper=1", "Cannot apply"),
        ("seed", "Cannot apply"),
    ],
)
def test_a_mistake_gets_its_fix(override, message):
    with pytest.raises(InputError, match=message):
        load_config(MINIMAL, [override])


def test_broken_toml_names_the_file_and_the_line(tmp_path):
    (tmp_path / "job.toml").write_text("\ufeffseed = 1\n[interactions\n", "utf-8")
    with pytest.raises(InputError, match=r"job.toml.*line 2"):
        load_config(tmp_path / "job.toml")

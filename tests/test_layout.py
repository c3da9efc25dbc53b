"""The rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = [
    {"cli", "commands", "api", "testing"},
    {"workflows"},
    {"publishing"},
    {"evaluation"},
    {"recommendation"},
    {"data"},
    {"report", "tuning", "reading"},
    {"engine"},
    {"config"},
    {"metrics", "rerank", "models", "users", "items"},
]


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (f"{prefix}{alias.name}." for alias in node.names)


@pytest.mark.parametrize("depth", range(1, len(LAYERS)))
def test_imports_point_one_way(depth):
    above = [f"adaptdiv_spark.{name}." for layer in LAYERS[:depth] for name in layer]
    forbidden = tuple(above)
    files = [file for name in LAYERS[depth] for file in ROOT.glob(f"adaptdiv_spark/{name}/**/*.py")]
    assert files
    assert [
        name for file in files for name in imported_by(file) if name.startswith(forbidden)
    ] == []


def test_only_the_spark_engine_imports_pyspark():
    files = [file for file in ROOT.glob("adaptdiv_spark/**/*.py") if file.parent.name != "spark"]
    found = [
        file.name
        for file in files
        for name in imported_by(file)
        if name.startswith(("pyspark.", "py4j."))
    ]
    assert set(found) <= {"api.py", "daemon.py"}

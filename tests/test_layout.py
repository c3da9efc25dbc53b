"""The rules of docs/architecture.md."""

import ast
import graphlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.glob("adaptdiv_spark/**/*.py")
}
MATHEMATICS = {"metrics", "rerank", "models", "users"}
ENTRY_POINTS = {"api", "cli", "commands", "__main__"}


def imported_by(module, everywhere=True):
    """The modules that it imports: anywhere in its code, or only as it is loaded."""
    tree = ast.parse(MODULES[module].read_text("utf-8"))
    for node in ast.walk(tree) if everywhere else tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


def package_of(module):
    top, _, rest = module.partition(".")
    return rest.partition(".")[0] if top == "adaptdiv_spark" else top


def importers_of(*packages):
    return {one for one in MODULES if set(map(package_of, imported_by(one))) & set(packages)}


def test_there_is_no_circle_of_imports():
    graph = {module: set(imported_by(module, everywhere=False)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(MODULES)


def test_only_entry_points_call_workflows():
    assert set(map(package_of, importers_of("workflows"))) <= {"workflows", *ENTRY_POINTS}


def test_the_mathematics_knows_nothing_of_jobs_or_engines():
    own = [module for module in MODULES if package_of(module) in MATHEMATICS]
    loaded = {name for module in own for name in imported_by(module, everywhere=False)}
    loaded.discard("adaptdiv_spark.io.tables")  # which holds only config classes
    assert not set(map(package_of, loaded)) & {"dataset", "engine", "io", "lists", "publishing"}


def test_only_the_spark_engine_imports_pyspark():
    others = {one for one in importers_of("pyspark", "py4j") if ".engine.spark" not in one}
    assert others <= {"adaptdiv_spark.api"}

"""The verdict and the tables of a run. They come from its record alone."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from adaptdiv_spark.metrics import METRICS
from adaptdiv_spark.report import Cell, TextTable, Verdict
from adaptdiv_spark.report.wording import (
    Change,
    figure,
    heading,
    listed,
    narrowing,
    percent,
    what_changed,
)

Record = Mapping[str, Any]
"""`run.json`, or before publishing the run's summary. Older records lack some keys."""

_KEYS = ("ild", "coverage", "gini_equity", "max_share")


def run_overview(record: Record) -> tuple[Verdict, list[TextTable]]:
    return _verdict(record), [changes_table(record), *shelves_table(record), *arms_table(record)]


def changes_table(record: Record) -> TextTable:
    """Of a whole run, or of one of its shelves."""
    rows = [change.row() for change in changes_of(record)]
    return TextTable("Before and after re-ranking", ["", "before", "after", "change"], rows)


def changes_of(record: Record) -> list[Change]:
    before, after = (record["diversity"][stage] for stage in ("candidates", "reranked"))
    known = [key for key in _KEYS if after.get(key) is not None]
    return [Change(key, METRICS[key], before[key], after[key]) for key in known]


def shelves_table(record: Record) -> list[TextTable]:
    rows = [
        [
            name,
            f"{shelf['users']['served']:,}",
            _expected_loss(shelf),
            *_figures(shelf["diversity"]["reranked"]),
        ]
        for name, shelf in record.get("shelves", {}).items()
    ]
    header = ["Shelf", "users", "expected loss", *map(heading, _KEYS)]
    return [TextTable("Each shelf after re-ranking", header, rows, wide=True)] if rows else []


def arms_table(record: Record) -> list[TextTable]:
    rows = [
        [
            name,
            f"{arm['share']:.0%}",
            f"{arm['users']:,}",
            _expected_loss(arm),
            *_figures(arm["diversity"]),
        ]
        for name, arm in record.get("arms", {}).items()
    ]
    header = ["Arm", "share", "users", "expected loss", *map(heading, _KEYS)]
    note = "An arm with fewer users shows less of the catalogue, whatever its settings."
    return [TextTable("The experiment's arms", header, rows, note, wide=True)] if rows else []


def rules_table(record: Record) -> list[TextTable]:
    rules = record.get("rules", {})
    rows: list[list[object]] = []
    if match := rules.get("match"):
        rows.append(
            ["match", f"{match['users_with_unknown_value']:,} users have a value that no item has."]
        )
    if boost := rules.get("boost"):
        rows.append(
            ["boost", f"{boost['raised']:,} items are raised, and {boost['lowered']:,} lowered."]
        )
    for reserve in rules.get("reserve", []):
        did = (
            f"{reserve['items_served']:,} of its {reserve['items']:,} items fill "
            f"{reserve['places']:,} slots. {reserve['lists_unmet']:,} lists fall short."
        )
        rows.append([Cell("reserve", detail=reserve["where"]), did])
    if fatigue := rules.get("fatigue"):
        did = (
            f"{fatigue['users_with_ignored']:,} users ignored items that they were shown: "
            f"{fatigue['ignored_pairs']:,} pairs of user and item, of which "
            f"{fatigue['barred_pairs']:,} are barred."
        )
        rows.append(["fatigue", did])
    return [TextTable("What the rules did", [], rows, labels=2)] if rows else []


def trend_table(records: Sequence[Record]) -> list[TextTable]:
    """The newest first. Nothing for a first run."""
    rows = [
        [
            _moment(record),
            f"{record['users']['served']:,}",
            "-" if record.get("list_change") is None else f"{record['list_change']:.0%}",
            *_figures(record.get("diversity", {}).get("reranked", {})),
        ]
        for record in records
    ]
    header = ["Run", "users", "new since the run before", *map(heading, _KEYS)]
    return [TextTable("This run first", header, rows, wide=True)] if len(rows) > 1 else []


def _verdict(record: Record) -> Verdict:
    users, budget, changes = record["users"], record.get("budget", {}), changes_of(record)
    kinds = {
        "popular": "with no personal item",
        "short": "with a short list",
        "without_list": "others got none",
    }
    details = ", ".join(f"{users[kind]:,} {words}" for kind, words in kinds.items() if users[kind])
    headline = f"Served {users['served']:,} users" + (f" ({details})." if details else ".")
    better = (
        "more varied" if c.key == "ild" else "more evenly spread"
        for c in changes
        if c.tone == "good"
    )
    gains, loss = list(dict.fromkeys(better)), budget.get("expected_loss")
    headline += f" Their lists are {listed(gains)}" if gains else " Re-ranking gained little"
    headline += (
        f", and are expected to be {loss:.1%} less accurate." if loss and loss >= 0.0005 else "."
    )
    if narrowed := narrowing(budget.get("narrowed", {})):
        headline += " It narrowed the catalogue." if not gains else " But the catalogue narrowed."

    changed = what_changed(record.get("changed", {}).get("lists"), changes[0])
    if (new := record.get("list_change")) is not None:
        changed += f" {new:.0%} of returning users' items are new since the last run."
    advice = "Yes: the run passed its quality gates." if "gates" in record else ""
    if record.get("arms"):
        advice += " Once users have seen the lists, `adaptdiv readout` compares the arms."
    else:
        advice += " Before you ship new settings, check them with `adaptdiv evaluate`."
    points = {
        "What changed": changed,
        "What it cost": _cost(record),
        "Whether to ship": f"{advice} {narrowed}".strip(),
    }
    return Verdict(headline, points, "mixed" if narrowed else "good" if gains else "")


def _cost(record: Record) -> str:
    budget = record.get("budget", {})
    if record.get("changed", {}).get("lists") == 0:
        return "Nothing: every list holds its user's best candidates."
    if (loss := budget.get("expected_loss")) is None:
        return "Not known, as these scores are not probabilities. `adaptdiv evaluate` measures it."
    cost = f"By the model's own probabilities, ranking quality (nDCG) falls by {loss:.1%}."
    if budget["max_loss"]:
        cost += f" The budget, rerank.max_loss, is {percent(budget['max_loss'])}."
    parts = [*record.get("shelves", {}).values(), *record.get("arms", {}).values()]
    if any(part["budget"]["expected_loss"] is None for part in parts):
        cost += " Lists whose scores are not probabilities are not counted."
    return cost


def _expected_loss(record: Record) -> str:
    loss = record.get("budget", {}).get("expected_loss")
    return "-" if loss is None else f"{loss:.1%}"


def _moment(record: Record) -> str:
    stated = record["config"]["interactions"].get("as_of") or record["started"]
    return f"{datetime.fromisoformat(stated):%Y-%m-%d %H:%M}"


def _figures(diversity: Mapping[str, float | None]) -> list[str]:
    return [figure(METRICS[key], diversity.get(key)) for key in _KEYS]

"""The verdict and the tables of a run. They come from its record alone."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from adaptdiv_spark.metrics import METRICS
from adaptdiv_spark.report.page import Cell, Table, Verdict
from adaptdiv_spark.report.wording import Change, figure, heading, listed, what_changed

Record = Mapping[str, Any]
"""`run.json`, or before publishing the run's summary. Older records lack some keys."""

_KEYS = ("ild", "coverage", "gini_equity", "max_share")


def run_overview(record: Record) -> tuple[Verdict, list[Table]]:
    changes = changes_of(record)
    rows = [change.row() for change in changes]
    table = Table("Before and after re-ranking", ["", "before", "after", "change"], rows)
    return _verdict(record, changes), [table, *arms_table(record)]


def changes_of(record: Record) -> list[Change]:
    before, after = (record["diversity"][stage] for stage in ("candidates", "reranked"))
    known = [key for key in _KEYS if after.get(key) is not None]
    return [Change(key, METRICS[key], before[key], after[key]) for key in known]


def arms_table(record: Record) -> list[Table]:
    rows = [
        [name, f"{arm['share']:.0%}", f"{arm['users']:,}", *_figures(arm["diversity"])]
        for name, arm in record.get("arms", {}).items()
    ]
    header = ["Arm", "share", "users", *map(heading, _KEYS)]
    note = "An arm with fewer users shows less of the catalogue, whatever its settings."
    return [Table("The experiment's arms", header, rows, note, wide=True)] if rows else []


def rules_table(record: Record) -> list[Table]:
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
    return [Table("What the rules did", [], rows, labels=2)] if rows else []


def trend_table(records: Sequence[Record]) -> list[Table]:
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
    return [Table("This run first", header, rows, wide=True)] if len(rows) > 1 else []


def _verdict(record: Record, changes: Sequence[Change]) -> Verdict:
    users, changed = record["users"], record.get("changed", {}).get("lists")
    kinds = {"popular": "with popular items only", "short": "short", "without_list": "got none"}
    details = ", ".join(f"{users[kind]:,} {words}" for kind, words in kinds.items() if users[kind])
    served = f"Served {users['served']:,} users" + (f" ({details})." if details else ".")
    better, worse = ([c for c in changes if c.tone == tone] for tone in ("good", "bad"))
    gains = dict.fromkeys("more varied" if c.key == "ild" else "more evenly spread" for c in better)
    findings = [f"Their lists are {listed(list(gains))}."] if better else []
    if worse:
        findings.append(f"Worse than before: {listed([c.metric.name.lower() for c in worse])}.")
    finding = " ".join(findings) or "Re-ranking changed little."
    changed_text = what_changed(changed, [c for c in changes if c.tone])
    if (new := record.get("list_change")) is not None:
        changed_text += f" {new:.0%} of returning users' items are new since the last run."
    advice = "The run passed its quality gates. " if "gates" in record else ""
    if record.get("arms"):
        advice += "Once users have seen the lists, `adaptdiv readout` compares the arms."
    else:
        advice += "Before you ship new settings, see their cost with `adaptdiv evaluate`."
    if {change.key for change in worse} - {"ild"}:
        advice += " To spread exposure wider, raise exposure.strength."
    points = {
        "What changed": changed_text,
        "What it cost": "Not known: a run holds out no rows on which to measure accuracy.",
        "How sure": "These figures are counted on all lists, so they are exact.",
        "Whether to ship": advice,
    }
    return Verdict(f"{served} {finding}", points, "mixed" if worse else "good" if better else "")


def _moment(record: Record) -> str:
    stated = record["config"]["interactions"].get("as_of") or record["started"]
    return f"{datetime.fromisoformat(stated):%Y-%m-%d %H:%M}"


def _figures(diversity: Mapping[str, float | None]) -> list[str]:
    return [figure(METRICS[key], diversity.get(key)) for key in _KEYS]

"""The commands that take a config. Each calls its workflow, and prints the result."""

import json
import sys
from argparse import Namespace
from typing import Any

from adaptdiv_spark import api
from adaptdiv_spark.config import Config, load_config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.publishing.models import load_model, newest_model, save_model
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.report.console import print_overview, print_remarks, print_run, print_table, say
from adaptdiv_spark.report.measured import split_sentence
from adaptdiv_spark.workflows import run as running
from adaptdiv_spark.workflows import similar as finding
from adaptdiv_spark.workflows import tune as tuning

_OF_READOUT = "experiment began until runs value control sizes_p_value caps arms"
"""The keys of its record that `readout --json` prints."""


def check(config: Config, options: Namespace) -> None:
    profile = api.check(None, config)
    verdict, tables = profile.overview()
    for table in tables:
        print_table([table.header, *table.rows], indent=0)
        say("")
    say(*(f"{label}: {text}" for label, text in verdict.points.items()), "")
    print_remarks(profile)
    say(verdict.headline)


def run(config: Config, options: Namespace) -> None:
    print_run(api.run(None, config))


def train(config: Config, options: Namespace) -> None:
    with Job(None, config) as job:
        check_writable(job.engine, config.output.path, "models")
        model, folder = running.train(job), f"{config.output.path}/models/{job.id}"
        save_model(job.storage, model, folder)
    say(f"Trained {model.name} on {int(model.model.known.sum()):,} items.", f"Model: {folder}")


def recommend(config: Config, options: Namespace) -> None:
    with Job(None, config) as job:
        model = None
        if options.model or config.candidates.trainer:
            folder = options.model or newest_model(job.storage, config.output.path)
            model = load_model(job.storage, folder)
        print_run(running.run(job, model))


def evaluate(config: Config, options: Namespace) -> None:
    if options.lists:
        path = json.dumps(options.lists, ensure_ascii=False)
        config = load_config(config, [f"evaluate.lists.path={path}"])
    found = api.evaluate(None, config)
    if options.json:
        return _print_json(found.metrics, found.record)
    print_overview(*found.overview())
    say(split_sentence(found.record["split"]))
    for model, record in found.record["models"].items():
        if record["chosen"]:
            say(f"Chosen for {model}: {json.dumps(record['chosen'])}")
    return _print_report(found.folder, found.record)


def tune(config: Config, options: Namespace) -> None:
    lasting = [one for one in options.set if one.partition("=")[0].strip() != "interactions.as_of"]
    with Job(None, config) as job:
        found = tuning.tune(job, load_config(options.config, lasting))
    print_overview(*found.overview())
    _print_report(found.folder, found.record)
    say(f"Next: adaptdiv run {found.folder}/tuned.toml")


def explain(config: Config, options: Namespace) -> None:
    print_overview(*api.explain(None, config, options.user).overview())


def rollback(config: Config, options: Namespace) -> None:
    latest = api.rollback(None, config, options.to, similar=options.similar)
    say(f"LATEST names {latest.id}.", f"Lists: {latest.lists}")


def export(config: Config, options: Namespace) -> None:
    choices = {name: getattr(options, name) for name in ("titles", "similar", "columns")}
    say(f"Wrote {api.export(None, config, options.path, **choices):,} lists to {options.path}.")


def similar(config: Config, options: Namespace) -> None:
    with Job(None, config) as job:
        model = load_model(job.storage, options.model) if options.model else None
        published = finding.similar(job, model)
    counts = published.record["users"]
    say(f"Published lists for {counts['served']:,} of {counts['total']:,} items.")
    print_remarks(published.record)
    say(f"Lists: {published.lists}")


def readout(config: Config, options: Namespace) -> None:
    found = api.readout(None, config)
    if options.json:
        return _print_json({key: found.record[key] for key in _OF_READOUT.split()}, found.record)
    print_overview(*found.overview())
    return _print_report(found.folder, found.record)


def forget(config: Config, options: Namespace) -> None:
    print_overview(*api.forget(None, config, options.users).overview())


def _print_json(figures: dict[str, Any], record: dict[str, Any]) -> None:
    """Remarks go to standard error, so that standard output can be parsed."""
    print(json.dumps(figures, indent=2))
    print_remarks(record, sys.stderr)


def _print_report(folder: str, record: dict[str, Any]) -> None:
    print_remarks(record)
    say(f"Report: {folder}/report.html")

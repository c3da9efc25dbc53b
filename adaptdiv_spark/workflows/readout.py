"""`readout`: compare the arms of an experiment on what users did since it began."""

import json
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any

import numpy as np

from adaptdiv_spark.dataset.dataset import Dataset
from adaptdiv_spark.dataset.inputs import read_inputs
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import only_measuring
from adaptdiv_spark.experiments.activity import ServedNights, activity, cut_at_start
from adaptdiv_spark.experiments.comparison import OUTCOMES, compare
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.io.storage import Storage
from adaptdiv_spark.publishing import nights, runs
from adaptdiv_spark.publishing.nights import Night
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.publishing.runs import Run
from adaptdiv_spark.report import TextTable, Verdict
from adaptdiv_spark.report.html import Displayed, page_html
from adaptdiv_spark.report.readouts import readout_overview, readout_page
from adaptdiv_spark.workflows.evaluate import write_results


@dataclass(frozen=True, repr=False)
class Readout(Displayed):
    """What `readout` found."""

    folder: str
    """Holds `readout.json` and `report.html`."""
    record: dict[str, Any]
    """What `readout.json` holds."""

    @property
    def arms(self) -> dict[str, Any]:
        """By arm: `users`, `metrics` as observed, the `estimates` with their `margins`, and
        `against_control`. `groups` has the same for each group of users."""
        return self.record["arms"]

    @property
    def verdict(self) -> str:
        """In plain words."""
        return str(self.overview()[0])

    def overview(self) -> tuple[Verdict, list[TextTable]]:
        return readout_overview(self.record)


def readout(job: Job) -> Readout:
    """Every user who got a list in one of the experiment's runs counts, from that list on."""
    experiment, log, value = (
        job.config.experiment,
        job.config.interactions,
        job.config.readout.value,
    )
    if not experiment:
        raise InputError("readout compares the arms of an experiment. Add [experiment], and run.")
    if not log.time:
        raise InputError("readout must know which rows are new. Set interactions.time.")
    served, kept = _nights_of(job, experiment)
    check_writable(job.engine, job.config.output.path, "readouts")

    starts, now = np.array([night.start for night in served]), job.now.timestamp()
    timeline = ServedNights(starts, np.isin(np.arange(len(served)), list(kept)), now, log.time_zone)
    whole_log = {"interactions": log.model_copy(update={"window_days": None})}
    reading = job.with_config(only_measuring(job.config, {"count": 1}).model_copy(update=whole_log))
    cut = partial(cut_at_start, log=log, timeline=timeline)
    inputs = read_inputs(reading, serving=False, finish=cut)
    before, since = inputs.blocks.only("split_rows").sum(lambda block, _: block.split_rows, None)
    _check_rows(job, starts[0], before, since)

    shelves = list(dict.fromkeys(shelf for run in kept.values() for shelf in run.shelves))
    outcomes = [key for key in OUTCOMES if value or key != "value"]
    attributes = list(reading.config.attribute_sources)
    with job.stage("measure"):
        did = activity(Dataset(reading, inputs), experiment, timeline, kept, shelves, value)
        figures = compare(did.sum, experiment.shares, attributes, shelves, outcomes)
    until = min([job.tallies["interactions"].latest or now, *starts[max(kept) + 1 :]])
    record = {
        "experiment": experiment.name,
        "began": _instant(starts[0]).isoformat(),
        "until": _instant(max(until, starts[0])).isoformat(),
        "runs": [run.id for run in kept.values()],
        "value": value,
        "outcomes": outcomes,
        **figures,
    } | job.record()
    texts = {
        "readout.json": json.dumps(record, indent=2) + "\n",
        "report.html": page_html(readout_page(record)),
    }
    return Readout(write_results(job, "readouts", texts), record)


def _nights_of(job: Job, experiment: Experiment) -> tuple[list[Night], dict[int, Run]]:
    """The served nights from the experiment's first on and, by place in those, its kept runs."""
    name, output, until = experiment.name, job.config.output.path, job.now.timestamp()

    def work(storage: Storage, path: str) -> tuple[list[Night], dict[int, Run]]:
        served = nights.served(
            nights.history(storage, path, runs.find_latest(storage, path)), until
        )
        del served[: [*(night.experiment for night in served), name].index(name)]
        kept = {}
        for place, night in enumerate(served):
            if night.experiment == name and (run := runs.read_run(storage, path, night.run)):
                runs.whole_parts(storage, run)
                kept[place] = run
        return served, kept

    served, kept = runs.nearby(job.storage, output, work)
    if served and not kept:
        raise InputError(f"Every run of the experiment {name!r} has been deleted from {output}.")
    if not kept:
        raise InputError(
            f"No night that {output} served before {job.now:%Y-%m-%d %H:%M %Z} has the experiment "
            f"{name!r}; a backfill does not count. Check experiment.name and output.path, or "
            "publish a run first. For nights that were replayed, give --as-of their end."
        )
    for run in kept.values():
        arms = run.record["config"]["experiment"]["arms"]
        if {name: arm["share"] for name, arm in arms.items()} != experiment.shares:
            raise InputError(
                f"The run {run.id} has other arms or shares than the config, so users changed "
                "arms. Read out with that run's arms and --as-of the change, and give new arms a "
                "new experiment.name."
            )
    own = [place for place, night in enumerate(served) if night.experiment == name]
    lacking = {
        "whose runs have been deleted": [place for place in own if place not in kept],
        "that did not have the experiment": sorted(set(range(own[-1])) - set(own)),
    }
    for reason, places in lacking.items():
        if places:
            days = dict.fromkeys(f"{_instant(served[place].start):%Y-%m-%d}" for place in places)
            job.notes.append(f"These figures leave out the nights {reason}: {', '.join(days)}.")
    return served, kept


def _check_rows(job: Job, began: float, before: int, since: int) -> None:
    log, when = job.tables["interactions"].name, f"{_instant(began):%Y-%m-%d %H:%M %Z}"
    if not since:
        raise InputError(
            f"{log} has no row from the time of the experiment, which began at {when}. Read out "
            "when it has, or to replay the past, give each run its --as-of."
        )
    if not before:
        raise InputError(
            f"{log} has no row from before the experiment began at {when}. Users' quadrants come "
            "from those rows: let interactions.path name the whole log."
        )


def _instant(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)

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
from adaptdiv_spark.evaluation.given_lists import only_measuring
from adaptdiv_spark.experiments.activity import Periods, cut_at_start, sum_arms
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.publishing import runs
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.publishing.runs import Run, whole_parts
from adaptdiv_spark.report.display import Displayed
from adaptdiv_spark.report.html import page_html
from adaptdiv_spark.report.page import Table, Verdict
from adaptdiv_spark.report.readouts import readout_overview, readout_page
from adaptdiv_spark.users.history import SECONDS_A_DAY
from adaptdiv_spark.workflows.evaluate import write_results

_ITEMS_COMPARED = 20
"""The variety of a user's choices is that of their latest items, so that a bot costs no time."""


@dataclass(frozen=True, repr=False)
class Readout(Displayed):
    """What `readout` found."""

    folder: str
    """Holds `readout.json` and `report.html`."""
    record: dict[str, Any]
    """What `readout.json` holds."""

    @property
    def arms(self) -> dict[str, Any]:
        """By arm: `users`, `metrics`, `margins`, `against_control`, and the same by `groups`."""
        return self.record["arms"]

    @property
    def verdict(self) -> str:
        """In plain words."""
        return str(self.overview()[0])

    def overview(self) -> tuple[Verdict, list[Table]]:
        return readout_overview(self.record)


def readout(job: Job) -> Readout:
    """Every user who got a list in one of the experiment's runs counts, from that list on."""
    experiment, log = job.config.experiment, job.config.interactions
    if not experiment:
        raise InputError("readout compares the arms of an experiment. Add [experiment], and run.")
    if not log.time:
        raise InputError("readout must know which rows are new. Set interactions.time.")
    published, periods = _runs_of(job, experiment)
    check_writable(job.engine, job.config.output.path, "readouts")

    config = only_measuring(job.config, {"count": _ITEMS_COMPARED})
    whole_log = log.model_copy(update={"window_days": None})
    job.config = config = config.model_copy(update={"interactions": whole_log})
    earliest = periods.starts[0] - (log.window_days or np.inf) * SECONDS_A_DAY
    cut = partial(cut_at_start, config=config, periods=periods, earliest=earliest)
    shown = [(run.lists, run.live_from.timestamp()) for run in published]
    inputs = read_inputs(job, serving=False, shown=shown, finish=cut)
    before, since = inputs.blocks.only("split_rows").sum(lambda block, _: block.split_rows, None)
    began = published[0].live_from
    _check_rows(job, began, before, since)

    sums = sum_arms(Dataset(job, inputs), experiment, periods)
    control = "control" if "control" in experiment.arms else next(iter(experiment.arms))
    until = min(periods.ends[-1], job.tallies["interactions"].latest or np.inf)
    record = {
        "experiment": experiment.name,
        "began": began.astimezone(UTC).isoformat(),
        "until": datetime.fromtimestamp(max(until, periods.starts[0]), UTC).isoformat(),
        "runs": [run.id for run in published],
        **sums.record(experiment.shares, control, list(config.attribute_sources)),
    } | job.record()
    texts = {
        "readout.json": json.dumps(record, indent=2) + "\n",
        "report.html": page_html(readout_page(record)),
    }
    return Readout(write_results(job, "readouts", texts), record)


def _runs_of(job: Job, experiment: Experiment) -> tuple[list[Run], Periods]:
    """The oldest first. A run that was rolled back, or replaced by a backfill, does not count."""
    output, as_of = job.config.output.path, job.config.interactions.as_of
    line = runs.recent_runs(job.storage, output, None)
    found, spans, end = [], [], as_of.timestamp() if as_of else np.inf
    for run in line:
        if (start := run.live_from.timestamp()) < end:
            if run.facts.experiment == experiment.name:
                found.append(run)
                spans.append((start, end))
            end = start
    if not found:
        raise InputError(
            f"No run of {output}{' before as_of' if as_of else ''} has the experiment "
            f"{experiment.name!r}. Check experiment.name and output.path, or publish one first."
        )
    for run in found:
        arms = run.record["config"]["experiment"]["arms"]
        if {name: arm["share"] for name, arm in arms.items()} != experiment.shares:
            raise InputError(
                f"The run {run.id} has other arms or shares than the config, so users changed "
                "arms. Read out with that run's arms and --as-of the change, and give new arms a "
                "new experiment.name."
            )
    runs.nearby(job.storage, output, lambda near, _: [whole_parts(near, run) for run in found])
    has_ended = line[0].facts.experiment != experiment.name
    if has_ended and found[-1] is line[-1] and line[-1].facts.previous:
        job.notes.append(
            "The experiment has ended, and output.keep_runs may have deleted its first runs. "
            "These figures are of those that are left."
        )
    return found[::-1], Periods(*np.array(spans[::-1]).T)


def _check_rows(job: Job, began: datetime, before: int, since: int) -> None:
    log, when = job.tables["interactions"].name, f"{began:%Y-%m-%d %H:%M %Z}"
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

"""`tune`: search on the validation part, pick a setting, and confirm it on the test part."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tomlkit

from adaptdiv_spark import metrics
from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import TrainingPart, read_split
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.checks import check_reach
from adaptdiv_spark.evaluation.measuring import (
    Columns,
    Measurement,
    baselines_of,
    measure_solved,
    metric_names,
)
from adaptdiv_spark.evaluation.model_search import choose_model, points_to_try, spelt_out
from adaptdiv_spark.evaluation.picks import Findings, Setting
from adaptdiv_spark.evaluation.setting_search import (
    SettingScorer,
    exposures_of,
    grids_of,
    search,
    settings_to_try,
    with_exposure,
)
from adaptdiv_spark.exposure.solver import Solver
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.report.html import Displayed
from adaptdiv_spark.report.measured import Overview, report_of_tuning
from adaptdiv_spark.report.verdicts import Judged
from adaptdiv_spark.report.wording import percent
from adaptdiv_spark.rerank.plan import Plan
from adaptdiv_spark.rerank.settings import DEFAULT_MAX_LOSS
from adaptdiv_spark.workflows.check import check_before_training
from adaptdiv_spark.workflows.evaluate import wants_eild, write_results

SHOWN_BUDGETS = (0.01, 0.05, 0.1)


@dataclass(frozen=True, repr=False)
class Tuning(Displayed):
    """What `tune` found."""

    folder: str
    """Holds `tuned.toml`, `tuning.json` and `report.html`."""
    config: Config
    """The config with the chosen `candidates`, and the pick's `rerank` and `exposure`."""
    outcome: Findings
    results: Results
    """On the test part: the candidates, the pick, that of each other family and of each budget,
    and the simple rules."""
    record: dict[str, Any]
    _overview: Overview

    def overview(self) -> Overview:
        return self._overview


def tune(job: Job, nightly: Config | None = None) -> Tuning:
    """Find the model and the re-ranking that `[tune]` asks for, and write them as a config.

    `nightly` is the job's config without what was given for this one job, such as its date.
    """
    nightly, max_loss = nightly or job.config, job.config.rerank.max_loss or DEFAULT_MAX_LOSS
    if job.config.shelves:
        job.notes.append(
            "The config's own list was tuned, without the shelves. They inherit the tuned keys "
            "that they do not set; `adaptdiv evaluate` measures each."
        )
    job = job.with_config(config := _tunable(job.config))
    points = points_to_try(config)
    eild = wants_eild(config, points) or metrics.find(config.tune.diversity).needs == "embeddings"
    names = metric_names(config, eild)
    check_writable(job.engine, config.output.path, "tunings")
    dataset = read_split(job, keep_log=True, cold=False)
    for point in points:
        check_before_training(dataset, point.config)
    check_reach(dataset, config)

    if config.candidates.trainer:
        validation = dataset.for_validation(eild or any(point.needs_log for point in points))
    else:  # the file's maker has seen all rows before the test part, so none of them can validate
        validation, dataset = dataset.halves()
    chosen, plan, models = choose_model(validation, points)
    findings = explore(validation, plan, config, sorted({max_loss, *SHOWN_BUDGETS}))
    findings, tried = replace(findings, models=models), findings.trials.settings

    picks = {name: tried[row] for name, row in findings.picks(config.tune, max_loss).items()}
    by_budget = config.tune.model_copy(update={"pick": "budget"})
    shown = {
        f"{percent(one)} budget": tried[findings.best(by_budget, one)] for one in SHOWN_BUDGETS
    }
    plan = make_plan(dataset, training.fit(dataset, chosen.config), chosen.config)
    solved = confirm(dataset, plan, picks | shown, names, baselines_of(dataset, plan, config))
    budgets = dict(zip(picks | shown, solved.budgets, strict=True))

    picked = next(iter(picks.values()))
    if config.tune.pick == "budget" and picked == tried[0]:
        job.notes.append(
            f"No setting gains {config.tune.diversity} and is sure to lose at most "
            f"{percent(max_loss)}, so the pick changes least. Raise rerank.max_loss for more."
        )
    tuned = nightly.model_copy(update=picked._asdict() | {"candidates": spelt_out(chosen.config)})
    tree = tuned.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    results = solved.results
    record = {"split": dataset.record(), "validation": findings.record(config.tune, max_loss)}
    record |= {"test": results.record() | {"budgets": budgets}} | job.record()
    judged = Judged(solved, 0, config, {"budget": solved.budgets[0] | {"max_loss": max_loss}})
    of_budgets = {name: budgets[name] for name in shown}
    overview, page = report_of_tuning(dataset, judged, findings, picks | shown, of_budgets)
    texts = {
        "tuned.toml": f"# From `adaptdiv tune`, {job.id}.\n\n{tomlkit.dumps(tree)}",
        "tuning.json": json.dumps(record, indent=2) + "\n",
        "report.html": page,
    }
    return Tuning(write_results(job, "tunings", texts), tuned, findings, results, record, overview)


def explore(
    validation: TrainingPart, plan: Plan, config: Config, budgets: Sequence[float] = ()
) -> Findings:
    """Search the grids on the validation part. Where scores are probabilities, also try the
    config's own re-ranking at each of the budgets."""
    wanted, cap = config.tune, config.exposure.max_share
    with validation.job.stage("search"), Solver(validation, plan, cap) as solver:
        score = SettingScorer(validation, plan, wanted, solver, cap)
        if not (score.users and score.baseline[0]):
            raise InputError(
                f"The candidates hit no validation item of {score.users:,} users, so there is no "
                "accuracy to protect. Hold out more rows in [split], or raise tune.max_users."
            )
        grids = grids_of(wanted, config.rerank, config.exposure)
        limit = wanted.max_settings or settings_to_try(len(grids), score.users)
        trials = search(grids, score, np.inf if wanted.search == "grid" else limit, config.seed)
        trials = with_exposure(trials, exposures_of(wanted, config.exposure), score)
        own = Setting(config.rerank, config.exposure)
        if budgets and plan.probabilities and own.family in trials.by_family():
            keys = ({"max_loss": one, "relevance_weight": None} for one in budgets)
            reranks = (own.rerank.model_copy(update=update) for update in keys)
            trials += score.solved([own._replace(rerank=rerank) for rerank in reranks])
    return Findings(trials, score.baseline, score.signs, score.users, validation.sizes.tested_users)


def confirm(
    dataset: TrainingPart,
    plan: Plan,
    picks: Mapping[str, Setting],
    names: Sequence[str],
    baselines: Sequence[Columns] = (),
) -> Measurement:
    """Test each pick against the candidates, and an adaptive one against its method's plain one."""
    pairs, families = [], [pick.family for pick in picks.values()]
    for column, pick in enumerate(picks.values(), 1):
        plain = Setting(pick.rerank.model_copy(update={"adaptation": "none"})).family
        if pick.family != plain and plain in families:
            pairs.append((column, families.index(plain) + 1))
    return measure_solved(dataset, plan, picks, names, pairs, baselines)


def _tunable(config: Config) -> Config:
    """The config with a method, so that it has attributes, and without budget, arms or shelves."""
    if config.evaluate.lists:
        raise InputError("tune makes its own lists. Remove [evaluate.lists].")
    accuracy, diversity = map(metrics.find, (config.tune.accuracy, config.tune.diversity))
    if accuracy.of != "hits" or diversity.of not in ("lists", "exposure"):
        raise InputError("tune.accuracy must be a metric of hits, and tune.diversity must not.")
    if config.tune.pick == "harmonic_mean" and diversity.sign < 0:
        raise InputError(f"{config.tune.diversity} should fall, so choose another tune.pick.")
    method = {"method": "mmr"} if config.rerank.method == "none" else {}
    rerank = config.rerank.model_copy(update=method | {"max_loss": None})
    return config.model_copy(update={"rerank": rerank, "experiment": None, "shelves": {}})

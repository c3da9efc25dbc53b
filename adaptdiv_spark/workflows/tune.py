"""`tune`: search on the validation part, pick a setting, and confirm it on the test part."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tomlkit

from adaptdiv_spark.config import Config
from adaptdiv_spark.data.job import Job
from adaptdiv_spark.data.splitting import TrainingPart, read_split
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import Entry, Measurement, measure, metric_names
from adaptdiv_spark.evaluation.setting_scorer import SettingScorer
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.publishing import reports
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.recommendation import exposure, training
from adaptdiv_spark.recommendation.planning import make_plan
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.tuning.grid import exposures_of, family_of, grids_of
from adaptdiv_spark.tuning.outcome import Outcome
from adaptdiv_spark.tuning.picks import can_keep_budget
from adaptdiv_spark.tuning.search import SHARE_OF_GRID, Setting, search, with_exposure
from adaptdiv_spark.workflows.evaluate import wants_eild, write_results


@dataclass(frozen=True)
class Tuning:
    folder: str
    """Holds `tuned.toml`, `tuning.json` and `report.html`."""
    config: Config
    """The config with the pick's `rerank` and `exposure`."""
    outcome: Outcome
    results: Results
    """On the test part: the candidates, the pick, and the pick of each other family."""
    record: dict[str, Any]


def tune(job: Job) -> Tuning:
    """Find the setting of the re-ranker that `[tune]` asks for, and write it as a config."""
    job.config = config = _tunable(job.config)
    eild = wants_eild(config) or config.tune.diversity == "eild"
    check_writable(job.engine, job.config.output.path, "tunings")
    dataset = read_split(job, keep_log=True, cold=False)
    exposure.check_cap(dataset, config)
    validation = dataset.for_validation(keep_log=eild or config.needs_embeddings)
    outcome = explore(validation, make_plan(validation, training.fit(validation)), config)

    picks = outcome.picks(config.tune)
    plan = make_plan(dataset, training.fit(dataset))
    settings = {family: outcome.trials.settings[row] for family, row in picks.items()}
    confirmed = confirm(dataset, plan, settings, metric_names(config, eild))
    job.notes += _warnings(config, outcome, confirmed.results)

    tuned = with_setting(config, next(iter(settings.values())))
    record = {"split": dataset.record(), "validation": outcome.record(config.tune)}
    record |= {"test": confirmed.results.record()} | job.record()
    tree = tuned.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    texts = {
        "tuned.toml": f"# From `adaptdiv tune`, {job.id}.\n\n{tomlkit.dumps(tree)}",
        "tuning.json": json.dumps(record, indent=2) + "\n",
        "report.html": reports.tuning_report(dataset, outcome, confirmed),
    }
    folder = write_results(job, "tunings", texts)
    return Tuning(folder, tuned, outcome, confirmed.results, record)


def explore(validation: TrainingPart, plan: Plan, config: Config) -> Outcome:
    """Search the grids on the validation part."""
    wanted, score = config.tune, SettingScorer(validation, plan, config.tune)
    if not (score.users and (baseline := score.baseline())[0]):
        raise InputError(
            f"The candidates hit no validation item of {score.users:,} users, so there is no "
            "accuracy to protect. Raise split.validation_share or tune.max_users. Candidates from "
            "a file must come from a model that has not seen the validation part."
        )
    share = 1 if wanted.search == "grid" else SHARE_OF_GRID
    with validation.job.stage("search"):
        trials = search(grids_of(wanted, config.rerank), score, share, config.seed)
        trials = with_exposure(trials, exposures_of(wanted, config.exposure), score)
    return Outcome(trials, baseline, score.signs, score.users, validation.sizes.tested_users)


def confirm(
    dataset: TrainingPart, plan: Plan, picks: Mapping[str, Setting], names: Sequence[str]
) -> Measurement:
    """Test each pick against the candidates, and an adaptive one against its method's plain one."""
    settings = SettingArrays.of([None, *(pick.rerank for pick in picks.values())])
    if any(pick.exposure.is_on for pick in picks.values()):
        settings = settings._replace(prices=np.zeros((len(picks) + 1, dataset.items)))
    pairs, families = [], [family_of(pick.rerank) for pick in picks.values()]
    for column, pick in enumerate(picks.values(), 1):
        if pick.exposure.is_on:
            priced = exposure.before_and_after(
                dataset, plan, with_setting(dataset.job.config, pick)
            )
            settings.prices[column] = priced.prices[exposure.AFTER]
            settings.noise[column] = priced.noise[exposure.AFTER]
        pairs.append((column, 0))
        plain = family_of(pick.rerank.model_copy(update={"adaptation": "none"}))
        if pick.rerank.adaptation != "none" and plain in families:
            pairs.append((column, families.index(plain) + 1))
    return measure(dataset, [Entry(plan, settings, ["candidates", *picks])], names, pairs)


def with_setting(config: Config, setting: Setting) -> Config:
    return config.model_copy(update=setting._asdict())


def _tunable(config: Config) -> Config:
    """The config with a method, so that it has attributes, and without lists of others."""
    if config.rerank.method == "none":
        config = config.model_copy(
            update={"rerank": config.rerank.model_copy(update={"method": "mmr"})}
        )
    if config.evaluate.lists:
        raise InputError("tune makes its own lists. Remove [evaluate.lists].")
    if config.tune.diversity == "eild":
        config.item2vec.check()
    return config


def _warnings(config: Config, outcome: Outcome, test: Results) -> list[str]:
    """Where the budget did not hold."""
    wanted = config.tune
    notes: list[str] = []
    if wanted.pick != "budget":
        return notes
    if not can_keep_budget(
        outcome.trials.scores, outcome.trials.errors, outcome.baseline[0], wanted
    ):
        notes.append("No setting keeps to tune.max_loss, so the most accurate one was picked.")
    before = test.value(wanted.accuracy, 0)
    moved = test.differences(wanted.accuracy, 1)[0]
    if before and -moved.mean > wanted.max_loss * before:
        notes.append(
            f"On the test part the pick loses {-moved.mean / before:.1%} ± "
            f"{moved.margin / before:.1%} of {wanted.accuracy}; the budget was "
            f"{wanted.max_loss:.1%}. The best of many settings is partly lucky on validation: "
            "tune on more users, or raise tune.caution."
        )
    return notes

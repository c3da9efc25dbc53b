"""`tune`: search on the validation part, pick a setting, and confirm it on the test part."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tomlkit

from adaptdiv_spark import metrics
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.candidates import training
from adaptdiv_spark.config import Config
from adaptdiv_spark.dataset.job import Job
from adaptdiv_spark.dataset.splitting import TrainingPart, read_split
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.evaluation.measuring import Entry, Measurement, measure, metric_names
from adaptdiv_spark.evaluation.model_choice import choose_model, spelt_out, variants_to_try
from adaptdiv_spark.evaluation.outcome import Outcome
from adaptdiv_spark.evaluation.picks import LEAST_GAIN, can_keep_budget
from adaptdiv_spark.evaluation.reach import check_reach
from adaptdiv_spark.evaluation.setting_scorer import SettingScorer
from adaptdiv_spark.evaluation.setting_search import (
    Setting,
    budget_for,
    exposures_of,
    family_of,
    grids_of,
    search,
    with_exposure,
)
from adaptdiv_spark.exposure.prices import stacked, with_prices
from adaptdiv_spark.exposure.samples import PriceSample
from adaptdiv_spark.exposure.solver import AFTER, check_cap, settle
from adaptdiv_spark.lists.planning import make_plan
from adaptdiv_spark.metrics.results import Results
from adaptdiv_spark.publishing.publish import check_writable
from adaptdiv_spark.report.display import Displayed
from adaptdiv_spark.report.measured import tuning_overview, tuning_report
from adaptdiv_spark.report.page import Table, Verdict
from adaptdiv_spark.rerank.reranker import Plan
from adaptdiv_spark.rerank.settings import SettingArrays
from adaptdiv_spark.rules.building import check_rules
from adaptdiv_spark.workflows.evaluate import wants_eild, write_results


@dataclass(frozen=True, repr=False)
class Tuning(Displayed):
    folder: str
    """Holds `tuned.toml`, `tuning.json` and `report.html`."""
    config: Config
    """The config with the chosen `candidates`, and the pick's `rerank` and `exposure`."""
    outcome: Outcome
    results: Results
    """On the test part: the candidates, the pick, and the pick of each other family."""
    record: dict[str, Any]

    def overview(self) -> tuple[Verdict, list[Table]]:
        return tuning_overview(self.results, self.outcome, self.config.tune)


def tune(job: Job, nightly: Config | None = None) -> Tuning:
    """Find the model and the re-ranking that `[tune]` asks for, and write them as a config.

    `nightly` is the job's config without what was given for this one job, such as its date.
    """
    job.config = config = _tunable(job.config)
    variants = variants_to_try(config)
    eild = wants_eild(config, variants) or metrics.find(config.tune.diversity).needs == "embeddings"
    names = metric_names(config, eild)
    check_writable(job.engine, config.output.path, "tunings")
    dataset = read_split(job, keep_log=True, cold=False)
    check_reach(dataset)
    check_rules(dataset, config)
    check_cap(dataset, config)
    for variant in variants:
        training.check_limits(dataset, variant.config)

    embeds = eild or any(variant.config.needs_embeddings for variant in variants)
    validation = dataset.for_validation(keep_log=embeds)
    chosen, plan, models = choose_model(validation, variants)
    outcome = replace(explore(validation, plan, config), models=models)

    picks = {name: outcome.trials.settings[row] for name, row in outcome.picks(config.tune).items()}
    plan = make_plan(dataset, training.fit(dataset, chosen.config), chosen.config)
    confirmed = confirm(dataset, plan, picks, names)
    job.notes += _warnings(config, outcome, confirmed.results)

    tuned = with_setting(nightly or config, next(iter(picks.values())))
    tuned = tuned.model_copy(update={"candidates": spelt_out(chosen.config)})
    record = {"split": dataset.record(), "validation": outcome.record(config.tune)}
    record |= {"test": confirmed.results.record()} | job.record()
    tree = tuned.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    texts = {
        "tuned.toml": f"# From `adaptdiv tune`, {job.id}.\n\n{tomlkit.dumps(tree)}",
        "tuning.json": json.dumps(record, indent=2) + "\n",
        "report.html": tuning_report(dataset, outcome, confirmed),
    }
    folder = write_results(job, "tunings", texts)
    return Tuning(folder, tuned, outcome, confirmed.results, record)


def explore(validation: TrainingPart, plan: Plan, config: Config) -> Outcome:
    """Search the grids on the validation part."""
    wanted, score = config.tune, SettingScorer(validation, plan, config.tune)
    if not (score.users and score.baseline[0]):
        raise InputError(
            f"The candidates hit no validation item of {score.users:,} users, so there is no "
            "accuracy to protect. Raise split.validation_share or tune.max_users. Candidates from "
            "a file must come from a model that has not seen the validation part."
        )
    grids = grids_of(wanted, config.rerank, config.exposure)
    budget = wanted.max_settings or budget_for(len(grids), score.users)
    with validation.job.stage("search"):
        trials = search(grids, score, np.inf if wanted.search == "grid" else budget, config.seed)
        trials = with_exposure(trials, exposures_of(wanted, config.exposure), score)
    return Outcome(trials, score.baseline, score.signs, score.users, validation.sizes.tested_users)


def confirm(
    dataset: TrainingPart, plan: Plan, picks: Mapping[str, Setting], names: Sequence[str]
) -> Measurement:
    """Test each pick against the candidates, and an adaptive one against its method's plain one.

    The first pick's lists are those that a run would publish. The others keep their first prices.
    """
    first, *others = picks.values()
    pairs, families = [], [family_of(pick.rerank) for pick in picks.values()]
    for column, pick in enumerate(picks.values(), 1):
        pairs.append((column, 0))
        plain = family_of(pick.rerank.model_copy(update={"adaptation": "none"}))
        if pick.rerank.adaptation != "none" and plain in families:
            pairs.append((column, families.index(plain) + 1))
    beside = []
    if others:
        reranks, exposures = zip(*others, strict=True)
        beside = [with_prices(SettingArrays.of(reranks), exposures, PriceSample(dataset, plan))]

    def make(settings: SettingArrays) -> tuple[Measurement, Array, int]:
        entry = Entry(plan, stacked([settings, *beside]), ["candidates", *picks])
        measured = measure(dataset, [entry], names, pairs)
        sums = measured.results.sums
        return measured, sums.exposure[:2, : dataset.items], sums.lists[AFTER]

    return settle(dataset, plan, with_setting(dataset.job.config, first), make)[1]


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
    accuracy, diversity = map(metrics.find, (config.tune.accuracy, config.tune.diversity))
    if accuracy.of != "hits" or diversity.of == "hits":
        raise InputError("tune.accuracy must be a metric of hits, and tune.diversity must not.")
    if config.tune.pick == "harmonic_mean" and diversity.sign < 0:
        raise InputError(f"{config.tune.diversity} should fall, so choose another tune.pick.")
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
    row = next(iter(outcome.picks(wanted).values()))
    if np.allclose(outcome.trials.scores[row], outcome.baseline, rtol=1e-9, atol=0):
        notes.append(
            f"No setting gains {LEAST_GAIN:.0%} of {wanted.diversity} and is sure to keep to "
            "tune.max_loss, so the pick keeps the candidates' order. Raise tune.max_loss for more "
            "variety."
        )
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

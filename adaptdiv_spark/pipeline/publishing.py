"""Writes a run's folder, and only then points `LATEST` at it."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from adaptdiv_spark.errors import AdaptdivError
from adaptdiv_spark.pipeline.pricing import AFTER
from adaptdiv_spark.pipeline.serving import Recommendations
from adaptdiv_spark.pipeline.training import save_model

RUN_FORMAT = 1


@dataclass(frozen=True)
class Run:
    """A published run."""

    id: str
    folder: str
    record: dict[str, Any]
    """What `run.json` holds."""


def publish(result: Recommendations) -> Run:
    """A failure at any point leaves `LATEST`, and every earlier run, as they were."""
    job = result.dataset.job
    files, output = job.files, job.config.output
    folder = f"{output.path}/runs/{job.id}"
    try:
        with job.stage("write"):
            result.list_table().write(f"{folder}/recommendations")
            if output.profiles:
                result.profile_table().write(f"{folder}/profiles")
            if result.model:
                save_model(job.spark, result.model, f"{folder}/model")
            if job.config.exposure.is_on:
                files.write(f"{folder}/prices.json", json.dumps(_prices(result)))
        job.check_inputs_unchanged()
        record = {"format": RUN_FORMAT, "trained": "train" in job.seconds}
        record |= result.summary | job.record()
        files.write(f"{folder}/run.json", json.dumps(record, indent=2) + "\n")
    except BaseException:
        with contextlib.suppress(AdaptdivError):
            files.delete(folder)
        raise
    files.replace(f"{output.path}/LATEST", job.id + "\n")
    return Run(job.id, folder, record)


def _prices(result: Recommendations) -> dict[str, Any]:
    prices = result.settings.prices[AFTER]
    priced = np.flatnonzero(prices)
    by_item = zip(result.dataset.item_ids.take(priced).to_pylist(), prices[priced], strict=True)
    return {"noise": result.settings.noise[AFTER], "prices": dict(by_item)}

"""The measures of lists. To add one, write its function and give it an entry in `METRICS`."""

import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.errors import InputError
from adaptdiv_spark.metrics import formulas
from adaptdiv_spark.metrics.list_batch import ListBatch

Kind = Literal["hits", "lists", "exposure", "correlation"]


@dataclass(frozen=True)
class Metric:
    """A measure of lists, with the words by which reports explain it.

    >>> length = Metric("List length", "The items in a list.", lambda batch: batch.sizes)
    >>> length.of, length.sign
    ('lists', 1)
    """

    name: str
    """In plain words."""
    meaning: str
    """One sentence."""
    function: Callable[..., Any]
    of: Kind = "lists"
    """What the function takes and gives.

    - `lists`: a `ListBatch`. It gives (users, lists), with NaN where a list has no such figure.
    - `hits`: (users, lists, k) bool and each user's number of relevant items, (users, 1). It gives
      (users, lists).
    - `exposure`: the number of lists that hold each item, the number of lists, and `ItemStats`.
      It gives one number for all lists together.
    - `correlation`: a `ListBatch`. It gives (users, lists) and (users,), both in [0, 1] or NaN. The
      metric is their rank correlation over users.
    """
    lower_is_better: bool = False
    is_share: bool = False
    """Whether reports show it as a percentage."""
    needs: Literal["attributes", "embeddings"] | None = None
    """It is left out where the job lacks these."""

    @property
    def sign(self) -> int:
        """+1, or -1 where lower is better."""
        return -1 if self.lower_is_better else 1


METRICS = {
    "precision": Metric(
        "Right picks",
        "The share of a list's slots that hold an item that the user went on to choose.",
        formulas.precision,
        of="hits",
        is_share=True,
    ),
    "recall": Metric(
        "Choices found",
        "The share of what a user went on to choose that is in their list.",
        formulas.recall,
        of="hits",
        is_share=True,
    ),
    "ndcg": Metric(
        "Ranking quality",
        "Right picks, counted more near the top. A perfect list has 1.",
        formulas.ndcg,
        of="hits",
    ),
    "map": Metric(
        "Average precision",
        "The share of right picks down to each right pick, over all that a list could hold.",
        formulas.average_precision,
        of="hits",
    ),
    "map_hits": Metric(
        "Precision at the hits",
        "The share of right picks down to each right pick, over those that the list has.",
        formulas.average_precision_of_hits,
        of="hits",
    ),
    "mrr": Metric(
        "First right pick",
        "1 if the first item is a right pick, 1/2 if only the second is, and so on.",
        formulas.reciprocal_rank,
        of="hits",
    ),
    "hit_rate": Metric(
        "Users with a right pick",
        "The share of users who went on to choose any item of their list.",
        formulas.hit,
        of="hits",
        is_share=True,
    ),
    "ild": Metric(
        "Variety within a list",
        "How unlike two items of a list are: 0 is the same, 1 is nothing in common.",
        formulas.ild,
        needs="attributes",
    ),
    "s_recall": Metric(
        "Values covered",
        "The share of the catalogue's attribute values that one list has.",
        formulas.s_recall,
        is_share=True,
        needs="attributes",
    ),
    "alpha_ndcg": Metric(
        "New values early",
        "How soon a list brings attribute values that it has not had yet. About 1 at best.",
        formulas.alpha_ndcg,
        needs="attributes",
    ),
    "alpha_ndcg_relevant": Metric(
        "Varied right picks",
        "Right picks, counted more near the top and less where their values repeat.",
        formulas.alpha_ndcg_relevant,
        needs="attributes",
    ),
    "miscalibration": Metric(
        "Mismatch with taste",
        "How far a list's mix of attribute values is from that of the user's history.",
        formulas.miscalibration,
        lower_is_better=True,
        needs="attributes",
    ),
    "variety_fit": Metric(
        "Variety suits the user",
        "Whether users who go on to choose varied items get the more varied lists: -1 to 1.",
        formulas.variety_fit,
        of="correlation",
        needs="attributes",
    ),
    "eild": Metric(
        "Variety by behaviour",
        "How unlike two items of a list are, by which users meet them: 0 to 2.",
        formulas.eild,
        needs="embeddings",
    ),
    "epc": Metric(
        "Novelty",
        "How little known a list's items are: 0 for the most popular, 1 for one nobody chose.",
        formulas.epc,
    ),
    "coverage": Metric(
        "Catalogue shown",
        "The share of the catalogue that is in anybody's list.",
        lambda exposure, _, items: formulas.coverage(exposure[items.in_catalogue]),
        of="exposure",
        is_share=True,
    ),
    "gini_equity": Metric(
        "Evenness of exposure",
        "1 if all items are in equally many lists, near 0 if a few items fill them all.",
        lambda exposure, _, items: formulas.gini_equity(exposure[items.in_catalogue]),
        of="exposure",
    ),
    "max_share": Metric(
        "Top item's share",
        "The share of lists that hold the most recommended item.",
        lambda exposure, lists, _: exposure.max() / max(lists, 1),
        of="exposure",
        lower_is_better=True,
        is_share=True,
    ),
    "long_tail": Metric(
        "Long tail",
        "The share of slots that go to the least popular 80% of the catalogue.",
        lambda exposure, _, items: formulas.long_tail(exposure, items.in_tail),
        of="exposure",
        is_share=True,
    ),
    "personalization": Metric(
        "Difference between users",
        "The share of a list's items that another user's list lacks.",
        lambda exposure, lists, _: formulas.personalization(exposure, lists),
        of="exposure",
        is_share=True,
    ),
}


def find(key: str) -> Metric:
    """A metric of `METRICS`, one at a cutoff such as `map@5`, or `package.module:Name`.

    The last form imports code, so the key must come from the config and from no saved file.
    """
    key, _, cutoff = key.partition("@")
    metric = _imported(key) if ":" in key else METRICS[checked(key)]
    if not cutoff:
        return metric
    return replace(
        metric,
        name=f"{metric.name}, first {cutoff}",
        function=lambda hits, relevant: metric.function(hits[..., : int(cutoff)], relevant),
    )


def checked(key: str, *kinds: Kind) -> str:
    """For the config: the key, if it names a metric of one of these kinds. It imports nothing."""
    known = [name for name, metric in METRICS.items() if not kinds or metric.of in kinds]
    if key not in known and ":" not in key:
        raise ValueError(f'choose among {", ".join(known)}, or give "package.module:Name"')
    return key


def per_list(key: str, batch: ListBatch) -> Array:
    """(users, lists), NaN for users who do not count."""
    metric = find(key)
    if metric.of == "hits":
        relevant = batch.relevant.lengths[batch.tested, None]
        return batch.among_all(metric.function(batch.hits, relevant))
    values = np.asarray(metric.function(batch), float)
    if values.shape != batch.sizes.shape:
        raise InputError(
            f"The metric {key} gave the shape {values.shape}. It must give one number for each "
            f"user and list: {batch.sizes.shape}."
        )
    return values


def _imported(key: str) -> Metric:
    """A plain function stands for a metric of `lists`, described by its name and docstring."""
    try:
        found = pkgutil.resolve_name(key)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(
            f"The metric {key} cannot be imported: {error}. Check the name, and install its "
            "package or add its folder to PYTHONPATH."
        ) from None
    if inspect.isfunction(found):
        return Metric(found.__name__, (inspect.getdoc(found) or "").partition("\n")[0], found)
    if not isinstance(found, Metric):
        raise InputError(f"{key} is no metric. Name a function or an adaptdiv_spark.Metric.")
    return found

"""The measures of lists. To add one, write its function and give it a line in a table here."""

from collections.abc import Callable

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.metrics import accuracy, aggregate, diversity
from adaptdiv_spark.metrics.list_batch import ItemStats, ListBatch

ACCURACY: dict[str, Callable[[Array, Array], Array]] = {
    "precision": accuracy.precision,
    "recall": accuracy.recall,
    "ndcg": accuracy.ndcg,
    "map": accuracy.average_precision,
    "map_hits": accuracy.average_precision_of_hits,
    "mrr": accuracy.reciprocal_rank,
    "hit_rate": accuracy.hit,
}
ON_ATTRIBUTES: dict[str, Callable[[ListBatch], Array]] = {
    "ild": diversity.ild,
    "s_recall": diversity.s_recall,
    "alpha_ndcg": diversity.alpha_ndcg,
    "alpha_ndcg_relevant": diversity.alpha_ndcg_relevant,
    "miscalibration": diversity.miscalibration,
}
DIVERSITY = ON_ATTRIBUTES | {"eild": diversity.eild, "epc": diversity.epc}
AGGREGATE: dict[str, Callable[[Array, int, ItemStats], float]] = {
    "coverage": lambda exposure, _, by: aggregate.coverage(exposure[by.in_catalogue]),
    "gini_equity": lambda exposure, _, by: aggregate.gini_equity(exposure[by.in_catalogue]),
    "long_tail": lambda exposure, _, by: aggregate.long_tail(exposure, by.in_tail),
    "personalization": lambda exposure, lists, _: aggregate.personalization(exposure, lists),
}
"""From each item's exposure and the number of lists."""
LOWER_IS_BETTER = {"miscalibration"}


def per_list(name: str, batch: ListBatch) -> Array:
    """(users, lists), NaN for users who do not count. `map@5` is `map` on the first five places."""
    if name in DIVERSITY:
        return DIVERSITY[name](batch)
    name, _, cutoff = name.partition("@")
    hits = batch.hits[..., : int(cutoff)] if cutoff else batch.hits
    return batch.among_all(ACCURACY[name](hits, batch.relevant.lengths[batch.tested, None]))

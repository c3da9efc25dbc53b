"""The candidate models. To add one, write its file and give it a line in `Trainers`.

From a model's name to its class: one of `Trainers`, or "package.module:Name" from outside.
"""

import pkgutil
import sys

from adaptdiv_spark.models.als import Als
from adaptdiv_spark.models.baselines import Popularity, Random
from adaptdiv_spark.models.blend import Blend
from adaptdiv_spark.models.ease import Ease
from adaptdiv_spark.models.graph import Graph
from adaptdiv_spark.models.interface import Model, Trainer
from adaptdiv_spark.models.papers.item_to_item import BprSlim, ItemKnn
from adaptdiv_spark.models.papers.rank_als import RankAls
from adaptdiv_spark.models.papers.recnet import RecNet
from adaptdiv_spark.models.papers.user_vectors import Bpr, Fm, LightFm, SoftMargin
from adaptdiv_spark.models.ranked import Ranked
from adaptdiv_spark.models.trending import Trending
from adaptdiv_spark.section import Section


class Trainers(Section):
    """The settings of every model, each under the name that `candidates.model` gives it."""

    ranked: Ranked = Ranked()
    trending: Trending = Trending()
    blend: Blend = Blend()
    graph: Graph = Graph()
    random: Random = Random()
    popularity: Popularity = Popularity()
    als: Als = Als()
    rank_als: RankAls = RankAls()
    item_knn: ItemKnn = ItemKnn()
    ease: Ease = Ease()
    bpr_slim: BprSlim = BprSlim()
    bpr: Bpr = Bpr()
    soft_margin: SoftMargin = SoftMargin()
    fm: Fm = Fm()
    lightfm: LightFm = LightFm()
    recnet: RecNet = RecNet()


def is_outside(name: str) -> bool:
    return ":" in name


def import_trainer(name: str) -> type[Trainer]:
    """For a name in the config, which alone may name code to import. Raises a `ValueError`."""
    if not is_outside(name):
        if name not in Trainers.model_fields:
            known = ", ".join(Trainers.model_fields)
            raise ValueError(f'choose one of {known}, file, or "package.module:Name"')
        return type(getattr(Trainers(), name))
    try:
        found = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the module, which may raise anything
        raise ValueError(
            f"cannot import {name} ({type(error).__name__}: {error}); install its package, or put "
            "its folder on PYTHONPATH"
        ) from None
    if not _is_trainer(found):
        raise ValueError(
            f"{name} is not a subclass of adaptdiv_spark.models.interface.Trainer with a "
            "model_type and a fit"
        )
    return found


def loaded_trainer(name: str) -> type[Trainer] | None:
    """For a name in a saved model. It imports nothing."""
    if not is_outside(name):
        return import_trainer(name) if name in Trainers.model_fields else None
    module, _, path = name.partition(":")
    found = sys.modules.get(module)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if _is_trainer(found) else None  # type: ignore[return-value]


def _is_trainer(found: object) -> bool:
    if not (isinstance(found, type) and issubclass(found, Trainer)) or found.__abstractmethods__:
        return False
    fitted = getattr(found, "model_type", None)
    return isinstance(fitted, type) and issubclass(fitted, Model)

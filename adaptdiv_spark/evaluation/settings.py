"""The settings of `evaluate` and `tune`, and of the split that they share."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from adaptdiv_spark import metrics
from adaptdiv_spark.io.tables import ListTable
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.rerank.settings import Adaptation
from adaptdiv_spark.section import Section

Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Split(Section):
    """How the log is cut into a part to learn from and a part to test on."""

    method: Literal["user_time", "time", "random", "file"] | None = None
    """Hold out each user's last rows, all rows after one instant, a random share of each user's
    rows, or `test_path`. By default `file` with a `test_path`, `time` where times are dates and
    at least 100 users return, `user_time` with other times, and else `random`."""
    test_days: float | None = Field(None, gt=0)
    """For `time`: the length of the test part, which should be how long lists are served. By
    default `candidates.ranked.horizon_days`, or else the shortest of 1, 2, 4, 7, 14, 28 and 56 days
    in which 500 users return."""
    test_share: float = Field(0.3, gt=0, lt=1)
    """The share of rows that is tested on. `time` goes by shares only if one is set, or if times
    are not dates."""
    validation_share: float = Field(0.2, gt=0, lt=1)
    """The share of the training part that is cut off in the same way, to choose settings on."""
    test_path: str | None = Field(None, min_length=1)
    """The test part, laid out as the log is. It needs no time column. With one, rows that
    are also in the log are left out."""
    users: Literal["all", "positive"] = "all"
    """`positive` first drops the users who have no positive row in either part, as PANDOR does."""

    @model_validator(mode="after")
    def _one_test_part(self) -> Self:
        if self.test_path and self.method not in (None, "file"):
            raise ValueError('test_path goes with method = "file"; remove one of the two')
        if self.test_days and (self.test_path or self.method not in (None, "time")):
            raise ValueError('test_days goes with method = "time"; remove one of the two')
        if self.test_days and {"test_share", "validation_share"} & self.model_fields_set:
            raise ValueError("test_days and the shares both give the size of a part; keep one")
        return self


class Evaluate(Section):
    """What `evaluate` measures."""

    lists: ListTable | None = None
    """Finished lists from anywhere, to measure in place of the config's. `--lists` sets `path`."""
    metrics: list[str] = []
    """Metrics of your own to measure too, each as `"package.module:Name"`."""
    cutoffs: list[Annotated[int, Field(ge=1)]] = []
    """Shorter lengths at which accuracy is also measured, under names such as `map@5`."""
    eild: bool | None = None
    """Whether to measure `eild`, which trains Item2Vec. By default, only if the job does anyway."""
    eild_discount: float = Field(1, gt=0, le=1)
    """In `eild`, each rank weighs this times the rank before."""
    models: list[str] = []
    """Values of `candidates.model` to compare in one table. Each is tested against the first."""
    grids: dict[str, list[Grid]] = {}
    """By model, values to choose among on the validation part: `ease.regularization = [100, 1000]`.
    Keys are the model's own, or a half-life, for which 0 means none. A list of grids is their
    union."""
    choose_by: list[str] = Field(["ndcg"], min_length=1)
    """The metric of the candidates that chooses within a grid. Of several, their harmonic mean."""

    @field_validator("grids", mode="before")
    @classmethod
    def _one_or_several(cls, grids: Any) -> Any:
        if not isinstance(grids, dict):
            return grids
        return {model: [grid] if isinstance(grid, dict) else grid for model, grid in grids.items()}

    @field_validator("metrics", "choose_by")
    @classmethod
    def _known_metrics(cls, keys: list[str]) -> list[str]:
        return [metrics.checked(key) for key in keys]


TunedMethod = Literal["mmr", "mmr_max", "xquad", "xquad_product", "dpp", "calibrated"]
PickRule = Literal["budget", "most_accurate", "weighted_mean", "harmonic_mean"]


class Tune(Section):
    """What `tune` searches, and how it picks."""

    accuracy: str = "ndcg"
    """The metric to protect. The verdict of `evaluate` rests on it too."""
    diversity: str = "ild"
    """The metric to improve: any of diversity, novelty or exposure."""
    pick: PickRule = "budget"
    """The most diversity within `rerank.max_loss`, the paper's two rules, or the harmonic mean."""
    caution: float = Field(1.65, ge=0, le=5)
    """The standard errors that `budget` adds to each loss on the validation part. At 0 it takes
    the losses as measured, and then often passes the budget on new rows."""
    accuracy_weight: float = Field(0.5, ge=0, le=1)
    """For `weighted_mean`, on both metrics scaled to [0, 1] over the frontier."""
    models: list[str] | None = None
    """The models to choose among, each with its main settings. By default the config's own, and
    also `als` and `graph` if it names none. With `[]`, the model stays as the config has it."""
    methods: list[TunedMethod] = Field(["mmr", "xquad"], min_length=1)
    """The objectives to try. `mmr_max` and `xquad_product` stand for `rerank.redundancy`."""
    adaptations: list[Adaptation] = Field(["none", "quadrant", "fuzzy"], min_length=1)
    """Each is tried with each method."""
    search: Literal["frontier", "grid"] = "frontier"
    """`grid` tries every setting. `frontier` tries some, close to the best so far."""
    max_settings: int | None = Field(None, ge=10)
    """How many settings of each family `frontier` tries. By default 60 to 1,800: the fewer, the
    more users there are."""
    step: float = Field(0.05, ge=0.02, le=1)
    """The grid's step, for λ and for the four weights, which sum to 1."""
    novelty_weights: list[Annotated[float, Field(ge=0)]] | None = Field(None, min_length=1)
    """Values of `rerank.novelty_weight` to try. By default the config's own, or six from 0 to 0.8
    where `diversity` is `epc` or `long_tail`."""
    length_discounts: list[Annotated[float, Field(ge=-2, le=2)]] | None = Field(None, min_length=1)
    """Values of `rerank.length_discount` to try. By default the config's own."""
    strengths: list[Annotated[float, Field(ge=0, le=10)]] | None = Field(None, min_length=1)
    """Values of `exposure.strength` to try. By default the config's own, or eight from 0 to 2.5
    where `diversity` is `gini_equity` or `coverage`."""
    max_users: int = Field(10_000, ge=30)
    """The search uses a seeded sample of about this many users, where more have a relevant item."""

    @field_validator("accuracy")
    @classmethod
    def _of_accuracy(cls, name: str) -> str:
        return metrics.checked(name, "hits")

    @field_validator("diversity")
    @classmethod
    def _of_diversity(cls, name: str) -> str:
        return metrics.checked(name, "lists", "exposure")

    @field_validator("models")
    @classmethod
    def _known_models(cls, names: list[str] | None) -> list[str] | None:
        if set(names or ()) - Trainers.model_fields.keys():
            raise ValueError(f"choose among {', '.join(Trainers.model_fields)}")
        return names

    @field_validator("step")
    @classmethod
    def _divides_one(cls, step: float) -> float:
        if abs(round(1 / step) * step - 1) > 1e-6:
            raise ValueError("1 must be a multiple of it, as of 0.05, 0.1 or 0.25")
        return step

"""The settings of `evaluate`, and the split that `tune` shares."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from adaptdiv_spark.config.tables import ListTable
from adaptdiv_spark.metrics import checked
from adaptdiv_spark.section import Section

Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class Split(Section):
    """How the log is cut into a part to learn from and a part to test on."""

    method: Literal["user_time", "time", "random", "file"] | None = None
    """Hold out each user's last rows, all rows after one instant, a random share of each user's
    rows, or `test_path`. By default `file` with a `test_path`, `user_time` with a time column, and
    else `random`."""
    test_share: float = Field(0.3, gt=0, lt=1)
    """The share of rows that is tested on."""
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
        return [checked(key) for key in keys]

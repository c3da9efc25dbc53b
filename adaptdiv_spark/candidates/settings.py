"""Where candidates come from."""

from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.models import Trainers, import_trainer, is_outside
from adaptdiv_spark.models.interface import Trainer

MAX_CANDIDATES = 5_000


class Candidates(Trainers):
    """Where each user's candidates come from."""

    model: str = "blend"
    """One of the models below, `file`, or your own as `"package.module:Name"`. With a
    `[candidates.als]` table the default is `als`."""
    settings: dict[str, Any] = {}
    """The settings of your own model."""
    count: int = Field(200, ge=1, le=MAX_CANDIDATES)
    """How many candidates each list is picked from."""
    exclude: Literal["all", "positive", "none"] | None = None
    """Which of a user's own items are left out. By default `positive` for a flag, else `all`."""
    among: Literal["catalogue", "history"] = "catalogue"
    """`history` ranks only the items that the user has met, and by default excludes none."""
    half_life_days: float | None = Field(None, gt=0)
    """In scoring, an item's weight halves for so many days before the user's latest row."""
    half_life_items: float | None = Field(None, gt=0)
    """The same, counted in items."""
    file: CandidateTable | None = None
    """The table that `model = "file"` reads."""

    @model_validator(mode="before")
    @classmethod
    def _als_by_its_table(cls, keys: Any) -> Any:
        has_table = isinstance(keys, dict) and "als" in keys and not keys.get("file")
        return {"model": "als", **keys} if has_table else keys

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name != "file":
            import_trainer(name)
        return name

    @model_validator(mode="after")
    def _fit_the_model(self) -> Self:
        if self.file and "model" not in self.model_fields_set:
            raise ValueError('[candidates.file] is read only with model = "file"; set the model')
        if self.settings and not is_outside(self.model):
            raise ValueError(f"settings is for your own model; use [candidates.{self.model}]")
        try:
            trainer = self.trainer
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise ValueError(f"the settings of {self.model}: {'; '.join(faults)}") from None
        if self.half_life_days and self.half_life_items:
            raise ValueError("set either half_life_days or half_life_items, not both")
        if self.half_life and not (trainer and trainer.scores_from_history):
            raise ValueError(f"{self.model} does not score from a history; remove the half-life")
        if self.among == "history" and not trainer:
            raise ValueError('among = "history" is for models; filter the file with its query')
        return self

    @property
    def trainer(self) -> Trainer | None:
        if is_outside(self.model):
            return import_trainer(self.model)(**self.settings)
        return None if self.model == "file" else getattr(self, self.model)

    @property
    def half_life(self) -> tuple[float, Literal["days", "items"]] | None:
        if self.half_life_days:
            return self.half_life_days, "days"
        return (self.half_life_items, "items") if self.half_life_items else None

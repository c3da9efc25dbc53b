"""The whole config, and the checks that span its sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from adaptdiv_spark.config.evaluation import Evaluate, Split, Tune
from adaptdiv_spark.config.output import Gates, Output
from adaptdiv_spark.config.tables import (
    AttributeSource,
    CandidateTable,
    Interactions,
    Items,
    PairTable,
    UserTable,
)
from adaptdiv_spark.items.item2vec import Item2Vec
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.models.interface import Trainer
from adaptdiv_spark.rerank.settings import Exposure, Rerank
from adaptdiv_spark.section import Section

MAX_CANDIDATES = 5_000
MAX_ATTRIBUTES = 32


class Candidates(Trainers):
    """Where each user's candidates come from."""

    model: str = "als"
    """One of the models below, or `file`."""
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

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        if name != "file" and name not in Trainers.model_fields:
            raise ValueError(f"choose one of {', '.join(Trainers.model_fields)}, file")
        return name

    @model_validator(mode="after")
    def _fit_the_model(self) -> Self:
        if self.file and "model" not in self.model_fields_set:
            raise ValueError('[candidates.file] is read only with model = "file"; set the model')
        if self.half_life_days and self.half_life_items:
            raise ValueError("set either half_life_days or half_life_items, not both")
        if self.half_life and not (self.trainer and self.trainer.scores_from_history):
            raise ValueError(f"{self.model} does not score from a history; remove the half-life")
        if self.among == "history" and not self.trainer:
            raise ValueError('among = "history" is for models; filter the file with its query')
        return self

    @property
    def trainer(self) -> Trainer | None:
        return None if self.model == "file" else getattr(self, self.model)

    @property
    def half_life(self) -> tuple[float, Literal["days", "items"]] | None:
        if self.half_life_days:
            return self.half_life_days, "days"
        return (self.half_life_items, "items") if self.half_life_items else None


class Rules(Section):
    """What no list may break, popular fill included."""

    max_per_value: dict[str, Annotated[int, Field(ge=1)]] = {}
    """By attribute, the most items of one value in a list: `{ brand = 2 }`."""
    eligible: str | None = None
    """A Spark SQL condition on the catalogue's columns that an item must meet: `"in_stock"`."""
    blocked: PairTable | None = None
    """A table of users and the items that they must not get."""


class Config(Section):
    """A whole job."""

    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes every random choice."""
    interactions: Interactions
    items: Items | None = None
    users: UserTable | None = None
    """The users to serve. By default everyone in the log or among the candidates."""
    attributes: dict[str, AttributeSource] = Field({}, max_length=MAX_ATTRIBUTES)
    """By default there is one, `embedding`, from Item2Vec."""
    item2vec: Item2Vec = Item2Vec()
    candidates: Candidates = Candidates()
    rerank: Rerank = Rerank()
    rules: Rules = Rules()
    exposure: Exposure = Exposure()
    split: Split = Split()
    evaluate: Evaluate = Evaluate()
    tune: Tune = Tune()
    gates: Gates = Gates()
    output: Output = Output()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.candidates.count < self.rerank.count:
            raise ValueError(
                f"rerank.count is {self.rerank.count}, but there are only {self.candidates.count} "
                "candidates to pick from; raise candidates.count"
            )
        if self.candidates.half_life and not self.interactions.time:
            raise ValueError("a half-life needs a time column; set interactions.time")
        if self.rules.eligible and not self.items:
            raise ValueError("rules.eligible is a condition on the catalogue; add [items]")
        for name in self.rules.max_per_value:
            if name not in self.attribute_sources:
                raise ValueError(f"rules.max_per_value names {name}; add [attributes.{name}]")
        for name, source in self.attributes.items():
            if source.column and not (source.table or self.items):
                raise ValueError(f"attributes.{name} has no table to read; add [items], or a table")
        if self.attributes and not any(source.importance for source in self.attributes.values()):
            raise ValueError("every attribute has importance 0; raise one")
        return self

    @property
    def attribute_sources(self) -> dict[str, AttributeSource]:
        if self.attributes or self.rerank.method == "none":
            return self.attributes
        return {"embedding": AttributeSource(embedding=True)}

    @property
    def needs_embeddings(self) -> bool:
        trainer, sources = self.candidates.trainer, self.attribute_sources.values()
        # Values are clustered by their items' other attributes, or by embeddings without any.
        columns = [source for source in sources if source.column]
        lone = len(columns) == 1 and columns[0].clusters and not columns[0].features
        return bool(lone or (trainer and trainer.needs_embeddings) or len(columns) < len(sources))

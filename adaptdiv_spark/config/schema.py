"""The whole config, and the checks that span its sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from adaptdiv_spark.config.attributes import AttributeSource
from adaptdiv_spark.config.candidates import Candidates
from adaptdiv_spark.config.evaluation import Evaluate, Split
from adaptdiv_spark.config.output import Gates, Output
from adaptdiv_spark.config.rules import Rules
from adaptdiv_spark.config.tables import (
    Interactions,
    Items,
    UserTable,
)
from adaptdiv_spark.config.tune import Tune
from adaptdiv_spark.items.item2vec import Item2Vec
from adaptdiv_spark.rerank.exposure import Exposure
from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.section import Section

MAX_ATTRIBUTES = 32


class Config(Section):
    """A whole job."""

    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes every random choice."""
    engine: Literal["auto", "process", "spark"] = "auto"
    """Where the work runs. `auto` takes Spark under spark-submit, with `SPARK_REMOTE`, on a
    caller's session, where the config needs it, or where the log would not fit in memory."""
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

"""The whole config, and the checks that span its sections."""

from typing import Literal, Self

from pydantic import Field, ValidationError, model_validator

from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.evaluation.settings import Evaluate, Split, Tune
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.exposure.prices import Exposure
from adaptdiv_spark.io.tables import Interactions, Items, UserTable
from adaptdiv_spark.items.columns import AttributeSource
from adaptdiv_spark.items.item2vec import Item2Vec
from adaptdiv_spark.publishing.settings import Gates, Output
from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.rules.settings import Fatigue, Rules
from adaptdiv_spark.section import Section

MAX_ATTRIBUTES = 32
MAX_SHOWINGS = 1_000
"""The most that `fatigue.runs` times `rerank.count` may be."""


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
    fatigue: Fatigue = Fatigue()
    exposure: Exposure = Exposure()
    experiment: Experiment | None = None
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
        for name, source in self.attributes.items():
            if source.column and not (source.table or self.items):
                raise ValueError(f"attributes.{name} has no table to read; add [items], or a table")
        if self.attributes and not any(source.importance for source in self.attributes.values()):
            raise ValueError("every attribute has importance 0; raise one")
        return self

    @model_validator(mode="after")
    def _rules_can_hold(self) -> Self:
        rules, length, shown = self.rules, self.rerank.count, self.fatigue.shown
        for key in ("eligible", "match", "boost", "reserve"):
            if getattr(rules, key) and not self.items:
                raise ValueError(f"rules.{key} reads columns of the catalogue; add [items]")
        if rules.match and not self.users:
            raise ValueError("rules.match reads columns of a table of users; add [users]")
        for name in rules.max_per_value:
            if name not in self.attribute_sources:
                raise ValueError(f"rules.max_per_value names {name}; add [attributes.{name}]")
        ranks = [rank for reserve in rules.reserve for rank in reserve.ranks]
        if (needed := max([sum(reserve.count for reserve in rules.reserve), *ranks])) > length:
            raise ValueError(
                f"rules.reserve needs lists of {needed}, but rerank.count is {length}; reserve "
                "fewer or earlier places, or raise rerank.count"
            )
        if (showings := self.fatigue.runs * length) > MAX_SHOWINGS:
            raise ValueError(
                f"fatigue.runs times rerank.count is {showings:,}; the limit is {MAX_SHOWINGS:,}"
            )
        if shown and self.interactions.as_of and not shown.time:
            raise ValueError("as_of must cut fatigue.shown too; set fatigue.shown.time")
        return self

    @model_validator(mode="after")
    def _arms_are_valid(self) -> Self:
        counted = any(arm.fatigue.runs or arm.fatigue.shown for arm in self.arms.values())
        keys = self.fatigue.model_fields_set
        if keys and "runs" not in keys and not counted:
            raise ValueError("fatigue counts no showings; set fatigue.runs or fatigue.shown")
        return self

    @property
    def arms(self) -> "dict[str, Config]":
        """Each arm's whole config, in order of name. Without an experiment: this one, as ""."""
        if not self.experiment:
            return {"": self}
        # Every arm has the same attributes, so that their diversity can be compared.
        common = self.model_dump(exclude_unset=True, exclude={"experiment", "attributes"})
        common["attributes"], found = self.attribute_sources, {}
        for name in self.experiment.shares:
            own = self.experiment.arms[name].model_dump(exclude={"share"})
            if "shown" in own["fatigue"]:
                raise ValueError(f"experiment.arms.{name} sets fatigue.shown; move it to [fatigue]")
            sections = {key: common.get(key, {}) | keys for key, keys in own.items()}
            sections["fatigue"].setdefault("runs", 0)
            try:
                found[name] = Config.model_validate(common | sections)
            except ValidationError as error:
                problem = error.errors()[0]
                key = ".".join(map(str, ["experiment.arms", name, *problem["loc"]]))
                message = problem["msg"].removeprefix("Value error, ")
                unknown = problem["type"] == "extra_forbidden"
                raise ValueError(f"{key}: {'unknown key' if unknown else message}") from None
        return found

    @property
    def fatigue_runs(self) -> int:
        """How many of the last published runs fatigue reads, over all arms."""
        return max(arm.fatigue.runs * arm.fatigue.is_on for arm in self.arms.values())

    @property
    def attribute_sources(self) -> dict[str, AttributeSource]:
        arms = self.experiment.arms.values() if self.experiment else []
        methods = {self.rerank.method, *(str(arm.rerank.get("method", "none")) for arm in arms)}
        if self.attributes or methods == {"none"}:
            return self.attributes
        return {"embedding": AttributeSource(embedding=True)}

    @property
    def needs_embeddings(self) -> bool:
        trainer, sources = self.candidates.trainer, self.attribute_sources.values()
        # Values are clustered by their items' other attributes, or by embeddings without any.
        columns = [source for source in sources if source.column]
        lone = len(columns) == 1 and columns[0].clusters and not columns[0].features
        lone = lone and columns[0].kind in (None, "values")
        return bool(lone or (trainer and trainer.needs_embeddings) or len(columns) < len(sources))

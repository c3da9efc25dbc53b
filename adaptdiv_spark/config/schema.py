"""The whole config, and the checks that span its sections."""

from typing import Literal, NamedTuple, Self

from pydantic import Field, ValidationError, ValidationInfo, model_validator

from adaptdiv_spark.candidates.settings import Candidates
from adaptdiv_spark.evaluation.settings import Evaluate, Split, Tune
from adaptdiv_spark.experiments.settings import Experiment
from adaptdiv_spark.exposure import Exposure
from adaptdiv_spark.io.tables import Interactions, Items, Users
from adaptdiv_spark.items.columns import AttributeSource
from adaptdiv_spark.items.kinds import Item2Vec
from adaptdiv_spark.publishing.settings import Gates, Output, ReadoutSettings
from adaptdiv_spark.rerank.settings import Rerank
from adaptdiv_spark.rules.fatigue import FatigueSettings
from adaptdiv_spark.rules.registry import Rules, check_rule_settings
from adaptdiv_spark.section import Overrides, Section, Tree, laid_over

MAX_ATTRIBUTES = 32
MAX_SHELVES = 16


class Variant(NamedTuple):
    """One shelf of one arm. A name is "" where the config has no experiment, or no shelves."""

    arm: str
    shelf: str


class Config(Section):
    """A whole job."""

    seed: int = Field(0, ge=0, lt=2**31)
    """Fixes every random choice."""
    engine: Literal["auto", "process", "spark"] = "auto"
    """Where the work runs. `auto` takes Spark under spark-submit, with `SPARK_REMOTE`, on a
    caller's session, where the config needs it, or where the log would not fit in memory."""
    interactions: Interactions
    items: Items | None = None
    users: Users | None = None
    """The users to serve. By default everyone in the log or among the candidates."""
    attributes: dict[str, AttributeSource] = Field({}, max_length=MAX_ATTRIBUTES)
    """By default there is one, `embedding`, from Item2Vec."""
    item2vec: Item2Vec = Item2Vec()
    candidates: Candidates = Candidates()
    rerank: Rerank = Rerank()
    rules: Rules = Rules()
    fatigue: FatigueSettings = FatigueSettings()
    exposure: Exposure = Exposure()
    shelves: dict[str, Overrides] = Field({}, max_length=MAX_SHELVES)
    """Several lists for each user. They are filled in this order, with no item twice for a user."""
    experiment: Experiment | None = None
    split: Split = Split()
    evaluate: Evaluate = Evaluate()
    tune: Tune = Tune()
    readout: ReadoutSettings = ReadoutSettings()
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
        check_rule_settings(self)
        return self

    @model_validator(mode="after")
    def _variants_are_valid(self, info: ValidationInfo) -> Self:
        if "" in self.shelves or (self.experiment and "" in self.experiment.arms):
            raise ValueError("an arm or a shelf has an empty name; give it one")
        if info.context:  # this is a variant, of a config that is being checked as a whole
            return self
        variants = self.variants.values()
        if self.model_fields_set >= self.model_dump(exclude_none=True).keys():
            return self  # a run's record spells out every key, also those without effect
        tried = [*self.evaluate.models, *self.evaluate.grids, *(self.tune.models or [])]
        self.candidates.check_tables([*tried, *(one.candidates.model for one in variants)])
        counted = any(one.fatigue.runs or one.fatigue.shown for one in variants)
        keys = self.fatigue.model_fields_set
        if keys and "runs" not in keys and not counted:
            raise ValueError("fatigue counts no showings; set fatigue.runs or fatigue.shown")
        return self

    @property
    def arms(self) -> "dict[str, Config]":
        """Each arm's whole config, in order of name. Without an experiment: this one, as ""."""
        if not (experiment := self.experiment):
            return {"": self}
        found = {}
        for name in experiment.shares:
            arm = experiment.arms[name]
            shelves = {shelf: keys.sections for shelf, keys in self.shelves.items()}
            if arm.shelves is not None:
                shelves = laid_over(shelves, arm.shelves)
            kept = {shelf: keys for shelf, keys in shelves.items() if keys is not False}
            found[name] = self._with(arm, kept, f"experiment.arms.{name}")
        return found

    @property
    def variants(self) -> "dict[Variant, Config]":
        """The whole config of each arm's each shelf, in the order in which they are filled."""
        found = {}
        for arm, config in self.arms.items():
            prefix = f"experiment.arms.{arm}." if arm else ""
            for shelf, keys in config.shelves.items():
                found[Variant(arm, shelf)] = config._with(keys, {}, f"{prefix}shelves.{shelf}")
            if not config.shelves:
                found[Variant(arm, "")] = config
        return found

    def _with(self, overrides: Overrides, shelves: Tree, table: str) -> "Config":
        """This config with the keys of an arm or a shelf. `table` names those in messages."""
        if "shown" in overrides.fatigue:
            raise ValueError(f"{table} sets fatigue.shown; move it to [fatigue]")
        tree = self.model_dump(exclude_unset=True, exclude={"experiment", "attributes"})
        if model := overrides.candidates.get("model"):
            tree["candidates"] = self.candidates.keys_for(str(model))
        tree |= {name: laid_over(tree.get(name), keys) for name, keys in overrides.sections.items()}
        _drop_overruled(tree, overrides)
        # All have the same attributes, so that their diversity can be compared.
        own = {"attributes": self.attribute_sources, "shelves": shelves}
        try:
            found = Config.model_validate(tree | own, context=table)
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, [table, *problem["loc"]]))
            message = problem["msg"].removeprefix("Value error, ")
            unknown = problem["type"] == "extra_forbidden"
            raise ValueError(f"{key}: {'unknown key' if unknown else message}") from None
        try:  # an inherited table may be for another variant's model, and an arm's for its shelves'
            others = [one.candidates.model for one in found.variants.values()]
            found.candidates.check_tables([*self.candidates.model_fields_set, *others])
        except ValueError as error:
            raise ValueError(f"{table}: {error}") from None
        return found

    @property
    def page_length(self) -> int:
        """The most items that a user gets, over all their shelves."""
        arms = self.arms.values()
        return max(sum(one.rerank.count for one in arm.variants.values()) for arm in arms)

    @property
    def fatigue_runs(self) -> int:
        """How many of the last published runs fatigue reads, over all variants."""
        return max(one.fatigue.nights for one in self.variants.values())

    @property
    def attribute_sources(self) -> dict[str, AttributeSource]:
        arms = list(self.experiment.arms.values()) if self.experiment else []
        tables = [one.sections for one in (*arms, *self.shelves.values())]
        tables += [keys for arm in arms for keys in (arm.shelves or {}).values() if keys]
        varies = any(keys.get("rerank", {}).get("method", "none") != "none" for keys in tables)
        if self.attributes or not (varies or self.rerank.method != "none"):
            return self.attributes
        return {"embedding": AttributeSource(embedding=True)}

    @property
    def needs_embeddings(self) -> bool:
        trainers = [one.candidates.trainer for one in self.variants.values()]
        sources = self.attribute_sources.values()
        # Values are clustered by their items' other attributes, or by embeddings without any.
        columns = [source for source in sources if source.column]
        lone = len(columns) == 1 and columns[0].clusters and not columns[0].features
        lone = lone and columns[0].kind in (None, "values")
        by_model = any(trainer and trainer.needs_embeddings for trainer in trainers)
        return bool(lone or by_model or len(columns) < len(sources))


def _drop_overruled(tree: Tree, overrides: Overrides) -> None:
    """Remove the inherited keys that cannot hold beside those of an arm or a shelf."""
    rerank, candidates = tree.get("rerank", {}), tree.get("candidates", {})
    if "max_loss" in overrides.rerank:
        overruled = ["relevance_weight"]
    else:
        has_weight = "relevance_weight" in overrides.rerank or rerank.get("method") == "none"
        has_other_scores = overrides.candidates.get("model", "ranked") != "ranked"
        has_other_scores &= not (candidates.get("file") or {}).get("probabilities")
        overruled = ["max_loss"] * (has_weight or has_other_scores)
    overruled += ["half_life_days", "half_life_items"] * ("model" in overrides.candidates)
    overruled += ["redundancy"] * ("method" in overrides.rerank)
    for key in set(overruled) - {*overrides.rerank, *overrides.candidates}:
        rerank.pop(key, None)
        candidates.pop(key, None)

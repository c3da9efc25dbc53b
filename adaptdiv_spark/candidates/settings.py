"""Where candidates come from."""

from collections.abc import Iterable
from typing import Any, Literal, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from adaptdiv_spark.io.tables import CandidateTable
from adaptdiv_spark.models import Trainers, import_trainer, is_outside
from adaptdiv_spark.models.interface import Trainer

MAX_CANDIDATES = 5_000
Exclusion = Literal["all", "positive", "none"]


def tables_of(model: str) -> tuple[str, ...]:
    """The tables of `[candidates]` that are read with this model. The fill reads `trending`."""
    own = {"ranked": ("ranked", "blend")}.get(model, ("settings" if is_outside(model) else model,))
    return (*own, "trending")


def recorded_keys(keys: dict[str, Any]) -> dict[str, Any]:
    """The `[candidates]` of a run's record, of any release, as keys that are valid today."""
    unused = Trainers.model_fields.keys() - tables_of(keys["model"])
    keys = {key: value for key, value in keys.items() if key not in unused}
    if keys.get("als", {}).get("trainer") == "auto":
        keys["als"] = keys["als"] | {"trainer": "blocks"}
    return keys


class Candidates(Trainers):
    """Where each user's candidates come from."""

    model: str = "ranked"
    """One of the models below, `file`, or your own as `"package.module:Name"`."""
    settings: dict[str, Any] = {}
    """The settings of your own model."""
    count: int = Field(
        default_factory=lambda keys: 100 if keys.get("model") == "ranked" else 200,
        ge=1,
        le=MAX_CANDIDATES,
    )
    """How many candidates each list is picked from: by default 100 for `ranked`, and else 200."""
    exclude: Exclusion | None = None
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
        if self.model == "ranked":
            return self.ranked.over(self.blend)
        return None if self.model == "file" else getattr(self, self.model)

    @property
    def half_life(self) -> tuple[float, Literal["days", "items"]] | None:
        if self.half_life_days:
            return self.half_life_days, "days"
        return (self.half_life_items, "items") if self.half_life_items else None

    @property
    def needs_log(self) -> bool:
        """Whether the model reads the log's own rows, in training and in serving."""
        return self.model == "ranked"

    @property
    def gives_probabilities(self) -> bool:
        """Whether a candidate's score is the probability that the user takes it next."""
        from_file = self.model == "file" and self.file is not None and self.file.probabilities
        return self.model == "ranked" or from_file

    @property
    def model_settings(self) -> dict[str, Any]:
        """All that training depends on: configs with the same model and settings can share one."""
        settings = self.trainer.model_dump(mode="json") if self.trainer else {}
        if self.model == "ranked":
            settings["blend"] = self.blend.model_dump(mode="json")
        return settings

    def exclude_for(self, usual: Exclusion) -> Exclusion:
        """`exclude`, where the log's default is `usual`."""
        return self.exclude or ("none" if self.among == "history" else usual)

    def keys_for(self, model: str) -> dict[str, Any]:
        """The keys that are set, for this model and without the tables that it does not read."""
        unused = {*Trainers.model_fields, "file", "settings"} - set(tables_of(model))
        if model != self.model:
            unused.add("settings")
        return self.model_dump(exclude_unset=True, exclude=unused) | {"model": model}

    def check_tables(self, other_models: Iterable[str]) -> None:
        """Raise a `ValueError` for a table that neither `model` nor any of the others reads."""
        used = {table for model in (self.model, *other_models) for table in tables_of(model)}
        for name in sorted((Trainers.model_fields.keys() & self.model_fields_set) - used):
            table = getattr(self, name)
            # A run's record spells out every table, and may serve as a config.
            spelt_out = table.model_fields_set >= table.model_dump(exclude_none=True).keys()
            if not (spelt_out and not table.model_dump(exclude_defaults=True)):
                raise ValueError(
                    f"[candidates.{name}] has no effect, as the model is {self.model}; set "
                    f'candidates.model = "{name}", or remove the table'
                )

    def with_saved(self, model: str, settings: dict[str, Any]) -> "Candidates":
        """With a saved model's name and settings. A `ValueError` names a key that differs."""
        if "model" in self.model_fields_set and self.model != model:
            raise ValueError(f'was trained as {model}, but candidates.model is "{self.model}"')
        own = dict(settings)
        saved = {"blend": own.pop("blend")} if model == "ranked" else {}
        saved = recorded_keys(saved | {"model": model, tables_of(model)[0]: own})
        asked = self.model_dump(mode="json", exclude_unset=True)
        for table in tables_of(self.model)[:-1]:
            for key, value in asked.get(table, {}).items():
                if value != (trained := saved.get(table, {}).get(key)):
                    had = f"as {model}" if table not in saved else f"with {trained}"
                    raise ValueError(f"was trained {had}, but candidates.{table}.{key} is {value}")
        try:
            return Candidates.model_validate(self.keys_for(model) | saved)
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Value error, ")
            raise ValueError(f"does not fit [candidates] ({problem})") from None

"""The item attributes on which lists vary."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, field_validator, model_validator

from adaptdiv_spark.config.tables import ItemTable, Table
from adaptdiv_spark.section import Section

_UNUSED_KEYS = {
    "number": ("features",),
    "vector": ("features", "bucket", "pattern"),
    "text": ("features", "bucket", "separator"),
}


class FeatureTable(Table):
    """What is known of an attribute's values: one row for a value and a feature."""

    value: str = "value"
    """The column that holds the attribute's value."""
    feature: str = "feature"
    """The column that holds one feature of it."""


class AttributeSource(Section):
    """One attribute on which lists should vary."""

    column: str | None = None
    """The column of the catalogue, or of `table`."""
    table: ItemTable | None = None
    """A table of its own, with any number of rows an item."""
    kind: Literal["values", "number", "vector", "text"] | None = None
    """What the column holds. By default an array of floats is a vector, numbers with fractions and
    no `bucket` are a number, and all else is values."""
    embedding: bool = False
    """Use Item2Vec in place of a column: its vectors for similarity, its clusters as values."""
    pattern: str | None = None
    """A regular expression. Its first group, or its whole match, replaces the text."""
    separator: str | None = Field(None, min_length=1)
    """Splits the text into several values. An array column needs none."""
    missing: list[str] = []
    """Placeholders that are no value."""
    bucket: float | None = Field(None, gt=0)
    """Rounds numbers down to a multiple of this: 10 turns years into decades."""
    clusters: Annotated[int, Field(ge=2, le=1000)] | Literal["elbow"] | None = None
    """Replaces values by this many K-means clusters of them, or as many as the elbow shows. A
    vector, text or embedding has 20 clusters as its values by default, and a number 10 ranges."""
    features: FeatureTable | None = None
    """Describes values for clustering. By default their items' other attributes do."""
    importance: float = Field(1, ge=0)
    """Its weight in re-ranking, relative to the other attributes."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            return pattern and re.compile(pattern).pattern
        except re.error as error:
            raise ValueError(f"not a regular expression: {error}") from None

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.embedding == bool(self.column):
            raise ValueError("set either column or embedding = true")
        if self.features and not self.clusters:
            raise ValueError("features describe values for clustering; set clusters too")
        if self.embedding and self.kind:
            raise ValueError("kind says what a column holds; remove it, or embedding")
        for key in _UNUSED_KEYS.get(self.kind or "", ()):
            if getattr(self, key):
                raise ValueError(f'{key} does not apply to kind = "{self.kind}"; remove one')
        if self.kind == "number" and self.clusters and self.bucket:
            raise ValueError("a number's ranges come from either bucket or clusters; remove one")
        return self

"""The shop's own rules for its lists."""

from typing import Annotated

from pydantic import Field

from adaptdiv_spark.config.tables import PairTable
from adaptdiv_spark.section import Section


class Rules(Section):
    """What no list may break, popular fill included."""

    max_per_value: dict[str, Annotated[int, Field(ge=1)]] = {}
    """By attribute, the most items of one value in a list: `{ brand = 2 }`."""
    eligible: str | None = None
    """A Spark SQL condition on the catalogue's columns that an item must meet: `"in_stock"`."""
    blocked: PairTable | None = None
    """A table of users and the items that they must not get."""

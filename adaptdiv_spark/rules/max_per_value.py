"""`rules.max_per_value`: the most items of one value in a list. The greedy loop keeps count."""

from typing import TYPE_CHECKING

from pydantic import PositiveInt

from adaptdiv_spark.rules.rule import Rule
from adaptdiv_spark.section import Section

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config


class MaxPerValue(Rule):
    name = "max_per_value"

    class Settings(Section):
        max_per_value: dict[str, PositiveInt] = {}
        """By attribute, the most items of one value in a list: `{ brand = 2 }`."""

    @classmethod
    def check_config(cls, config: "Config") -> None:
        for name in config.rules.max_per_value:
            if name not in config.attribute_sources:
                raise ValueError(f"rules.max_per_value names {name}; add [attributes.{name}]")


def caps_of(config: "Config") -> list[int]:
    """For each attribute, with 0 for no cap."""
    return [config.rules.max_per_value.get(name, 0) for name in config.attribute_sources]

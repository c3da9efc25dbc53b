"""`rules.blocked`: items that single users must not get."""

from typing import TYPE_CHECKING

from adaptdiv_spark.io.tables import PairTable
from adaptdiv_spark.rules.rule import Bar
from adaptdiv_spark.section import Section

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config


class Blocked(Bar):
    """It needs nothing but its table, so `registry.BARS` has it in every plan."""

    name = "blocked"

    class Settings(Section):
        blocked: PairTable | None = None
        """A table of users and the items that they must not get."""

    @classmethod
    def source(cls, config: "Config") -> tuple[str, PairTable] | None:
        return config.rules.blocked and ("rules.blocked", config.rules.blocked)

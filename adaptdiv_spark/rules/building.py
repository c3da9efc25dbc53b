"""OLD: import these from `registry` and `reserve`."""

from adaptdiv_spark.rules.registry import check_rules, rules_of
from adaptdiv_spark.rules.reserve import reserves_of

__all__ = ["check_rules", "reserves_of", "rules_of"]

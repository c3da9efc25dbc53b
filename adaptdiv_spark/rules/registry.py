"""The list of rules, and the calls that put a question to all of them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from adaptdiv_spark.rules.blocked import Blocked
from adaptdiv_spark.rules.boost import Boost
from adaptdiv_spark.rules.eligible import Eligible
from adaptdiv_spark.rules.fatigue import Fatigue
from adaptdiv_spark.rules.match import Match
from adaptdiv_spark.rules.max_per_value import MaxPerValue
from adaptdiv_spark.rules.reserve import Reserves
from adaptdiv_spark.rules.rule import Disliked, MetEarlier, OnEarlierShelf, Rule
from adaptdiv_spark.section import Section

if TYPE_CHECKING:
    from adaptdiv_spark.config import Config
    from adaptdiv_spark.dataset.dataset import Dataset
    from adaptdiv_spark.rerank.plan import Plan

RULES: tuple[type[Rule], ...] = (Eligible, Blocked, Match, MaxPerValue, Boost, Reserves, Fatigue)
BARS = (Blocked(), Disliked(), MetEarlier(), OnEarlierShelf())
"""These need only a batch's rows, and hold in every plan."""

_SETTINGS = [rule.Settings for rule in reversed(RULES) if rule.Settings is not Section]


class Rules(*_SETTINGS):  # type: ignore[misc]
    """The shop's rules. They hold for every list, its fill included."""


def expressions_of(config: "Config") -> dict[str, str]:
    """The rules' SQL, by config key."""
    found = (rule.columns(config).expressions for rule in RULES)
    return {key: text for own in found for key, (text, _) in own.items()}


def check_rule_settings(config: "Config") -> None:
    """Raise `ValueError` where a rule does not agree with the rest of the config."""
    for rule in RULES:
        expressions, of_items, of_users = rule.columns(config)
        if (expressions or of_items) and not config.items:
            raise ValueError(f"rules.{rule.name} reads columns of the catalogue; add [items]")
        if of_users and not config.users:
            raise ValueError(f"rules.{rule.name} reads columns of a table of users; add [users]")
        rule.check_config(config)


def check_rules(dataset: "Dataset", config: "Config") -> None:
    """Raise before any training. What depends on the user is counted in the summary instead."""
    for rule in RULES:
        rule.check(dataset, config)
    rules_of(dataset, config)


def rules_of(dataset: "Dataset", config: "Config") -> tuple[Rule, ...]:
    """`config` is the job's, or that of any of its arms and shelves."""
    return tuple(found for rule in RULES if (found := rule.of(dataset, config)))


def summary_of(plan: "Plan", counts: Mapping[str, Any], notes: list[str]) -> dict[str, Any]:
    """What each rule did, from its counts over all of the plan's users."""
    return {rule.name: rule.summary(counts[rule.name], plan, notes) for rule in plan.rules}

"""`adaptdiv explain`: a user's profile and weights, and what each pick added."""

from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.commands.printing import print_table
from adaptdiv_spark.errors import printable

if TYPE_CHECKING:
    from adaptdiv_spark.recommendation.explanation import Pick

_QUADRANTS = {
    None: "none: too few items",
    1: "1: narrow, short",
    2: "2: varied, short",
    3: "3: narrow, long",
    4: "4: varied, long",
}


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.explain import explain

        found = explain(job, options.user)

    median = "" if found.median_length is None else f" (the median is {found.median_length:g})"
    arm = f", arm {found.arm}" if found.arm else ""
    print(printable(f"User {found.user} in run {found.run}{arm}"))
    print(f"\nProfile: {len(found.profile):,} items{median}")
    print_table([[_first(found.profile, 5)]])
    print()
    tastes = [
        [
            t.attribute,
            t.entropy,
            t.median,
            _QUADRANTS[t.quadrant],
            t.weight,
            _first([f"{v} {n}" for v, n in t.values]),
        ]
        for t in found.tastes
    ]
    print_table([["attribute", "entropy", "median", "quadrant", "weight", "commonest"], *tastes])

    if found.barred or found.unmet:
        print("\nRules")
        barred = [[f"{name} bars {count:,} items"] for name, count in found.barred.items()]
        print_table([*barred, *([f"too few items for the reserve {one}"] for one in found.unmet)])
    print("\nList")
    columns = _columns(found.picks)
    print_table([list(columns), *zip(*columns.values(), strict=True)])


def _columns(picks: Sequence["Pick"]) -> dict[str, Sequence[object]]:
    """By heading. Those after `variety` are left out where they would be empty."""
    rules = dict.fromkeys(name for pick in picks for name in pick.gains)
    optional: dict[str, Sequence[object]] = {
        **{name: [pick.gains.get(name, 0.0) for pick in picks] for name in rules},
        "price": [pick.price for pick in picks],
        "adds": [
            "; ".join(f"{name}: {_first(values)}" for name, values in pick.new_values.items())
            for pick in picks
        ],
        "because of": [pick.reserve or ", ".join(pick.because) for pick in picks],
    }
    return {
        "rank": range(1, len(picks) + 1),
        "before": [pick.rank_before for pick in picks],
        "title": [pick.title for pick in picks],
        "source": [pick.source for pick in picks],
        "relevance": [pick.relevance for pick in picks],
        "variety": [pick.variety for pick in picks],
        **{heading: cells for heading, cells in optional.items() if any(cells)},
    }


def _first(texts: Sequence[str], count: int = 3) -> str:
    return ", ".join(texts[:count]) + (f" and {len(texts) - count:,} more" if texts[count:] else "")

"""`adaptdiv explain`: a user's profile and weights, and what each pick added."""

from argparse import Namespace
from collections.abc import Sequence

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.commands.printing import print_table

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
    print(f"User {found.user} in run {found.run}\n\nProfile: {len(found.profile):,} items{median}")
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

    print("\nList")
    header = ["rank", "before", "title", "source", "relevance", "variety", "price", "adds"]
    rows: list[list[object]] = [[*header]]
    for rank, pick in enumerate(found.picks, 1):
        adds = "; ".join(f"{name}: {_first(values)}" for name, values in pick.new_values.items())
        figures = [pick.relevance, pick.variety, pick.price]
        rows.append([rank, pick.rank_before, pick.title, pick.source, *figures, adds])
    if not any(pick.price for pick in found.picks):
        rows = [[*row[:-2], row[-1]] for row in rows]
    print_table(rows)


def _first(texts: Sequence[str], count: int = 3) -> str:
    return ", ".join(texts[:count]) + (f" and {len(texts) - count:,} more" if texts[count:] else "")

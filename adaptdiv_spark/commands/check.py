"""`adaptdiv check`: validate and profile the input, without training."""

from argparse import Namespace
from typing import Any

from adaptdiv_spark.commands import job_of
from adaptdiv_spark.commands.printing import print_remarks, print_table


def main(options: Namespace) -> None:
    with job_of(options) as job:
        from adaptdiv_spark.workflows.check import check

        profile = check(job)
    users, items, pairs = profile["users"], profile["items"], profile["pairs"]
    tables = [[key, f"{n['read']:,}", f"{n['kept']:,}"] for key, n in profile["rows"].items()]
    print_table([["Table", "rows", "kept"], *tables], indent=0)
    print(
        f"\nUsers: {users['total']:,}. {users['with_profile']:,} have a profile (median length "
        f"{users['median_length'] or 0:g}, longest {users['longest']:,}), and "
        f"{users['classed']:,} have enough for a quadrant.\n"
        f"Items: {items['catalogue']:,} in the catalogue, of which {items['eligible']:,} are "
        f"eligible and {items['unseen']:,} are not in the log. The log has "
        f"{items['outside_catalogue']:,} others.\n"
        f"Pairs of user and item: {pairs['total']:,}, of which {pairs['positive']:,} are positive."
    )
    if profile["newest_row"]:
        print(f"Newest row: {profile['newest_row']}")
    if attributes := [_attribute_row(*item) for item in profile["attributes"].items()]:
        print()
        print_table([["Attribute", "values", "items with one", "commonest"], *attributes], indent=0)
    print()
    print_remarks(profile)
    print("The config and the input are fit to run.")


def _attribute_row(name: str, found: dict[str, Any]) -> list[str]:
    commonest = ", ".join(
        f"{value[:30]} {share:.0%}" for value, share in found["commonest"].items()
    )
    return [name, f"{found['values']:,}", f"{found['items_with_value']:.0%}", commonest]

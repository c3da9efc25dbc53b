"""Finds the columns that the config names."""

import re
from collections.abc import Mapping, Sequence

from adaptdiv_spark.errors import InputError


def folded(name: str) -> str:
    return name.strip().casefold()


def words_of(name: str) -> list[str]:
    """In lower case, whether the name is written `rowNumber`, `row_number` or `Row number`."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def find_columns(wanted: Mapping[str, str], present: Sequence[str], table: str) -> dict[str, str]:
    """Map each config key to the table's own spelling of the column that it names."""
    found = {}
    for key, name in wanted.items():
        matches = [column for column in present if column == name]
        matches = matches or [column for column in present if folded(column) == folded(name)]
        if len(matches) > 1:
            raise InputError(f"{table} has {len(matches)} columns named {name!r}. Rename one.")
        if not matches:
            section = key.rpartition(".")[0]
            raise InputError(
                f"{table} has no column {name!r}. Its columns are "
                f"{', '.join(repr(column[:40]) for column in present[:30])}. Set {key} to one of "
                f"them or, if a text file has no header, name its columns in {section}.columns."
            )
        found[key] = matches[0]
    return found

"""Ids that are not what they seem: placeholders, and one id in two spellings."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from adaptdiv_spark.arrays import Array

_WORDS = ("na", "n/a", "#n/a", "<na>", "nan", "null", "(null)", "none", "nil", "undefined")
_OTHERS = ("unknown", "(not set)", "anonymous", "anon", "guest", "<pad>", "[pad]", "<unk>", "[unk]")
PLACEHOLDERS = sorted(
    {case(word) for word in _WORDS + _OTHERS for case in (str.lower, str.upper, str.title)}
    | {"NaN", "\\N", "-", "?", "-1", "-1.0", "00000000-0000-0000-0000-000000000000"}
)
"""What programs write where they have no id."""

_LOOSENINGS = (
    (r"^\{?(\w{8})-(\w{4})-(\w{4})-(\w{4})-(\w{12})\}?$", r"\1\2\3\4\5"),
    (r"^(-?\d+)[.,]0+$", r"\1"),
    (r"^\+?0*(\d)", r"\1"),
    (r"^(\d{1,3}),(\d{3})$", r"\1\2"),
)
_AMBIGUOUS_SHARE = 0.1


class Respelt(NamedTuple):
    """Ids that another table has only in another spelling."""

    found: Array
    """(ids,) bool."""
    pair: tuple[str, str] | None
    """One of them, and the other table's spelling of it."""


def is_placeholder(ids: pa.StringArray) -> Array:
    return pc.is_in(ids, pa.array(PLACEHOLDERS)).to_numpy(zero_copy_only=False)


def rounded_id(ids: pa.StringArray, name: str) -> str | None:
    """An error's message, if a spreadsheet has rounded an id to the like of `4.39801E+10`."""
    found = ids.filter(pc.match_substring_regex(ids, r"^\d([.,]\d+)?[eE]\+\d\d$"))
    if not len(found):
        return None
    return (
        f"{name} has the id {found[0].as_py()!r}, a number that has lost digits. Export the column "
        "again, as text."
    )


def loosened(ids: pa.StringArray) -> pa.StringArray:
    """One spelling for all that exports and spreadsheets make of an id.

    It has no outer quotes or spaces, leading zeros, `.0`, capitals or dashes of a UUID.
    """
    loose = pc.utf8_lower(pc.utf8_trim(ids, " \t\"'=\u00a0\u200b\ufeff"))
    if pc.string_is_ascii(loose).false_count:
        loose = pc.utf8_normalize(loose, "NFKC")
    # Rewriting is slow, and most ids need none.
    odd = pc.match_substring_regex(loose, r"^[+0]|[-.,]")
    rewritten = loose.filter(odd)
    for pattern, replacement in _LOOSENINGS:
        rewritten = pc.replace_substring_regex(rewritten, pattern, replacement)
    return pc.replace_with_mask(loose, odd, rewritten)


def alike(ids: pa.StringArray, loose: pa.StringArray) -> pa.StringArray:
    """Those of the ids that have one of these loosened spellings."""
    return ids.filter(pc.is_in(loosened(ids), loose))


def respelt(unmatched: pa.StringArray, among: pa.StringArray) -> Respelt:
    """`among` holds distinct ids, and none of `unmatched`.

    Where it tells such spellings apart itself, as with `007` and `7`, they are different ids.
    """
    if not len(unmatched):
        return Respelt(np.zeros(0, bool), None)
    loose = loosened(unmatched)
    near = alike(among, loose)
    keys = loosened(near)
    spellings = keys.value_counts().field("counts").to_numpy()
    places = pc.index_in(loose, keys).fill_null(-1).to_numpy()
    if not len(near) or np.mean(spellings > 1) > _AMBIGUOUS_SHARE:
        return Respelt(np.zeros(len(unmatched), bool), None)
    first = np.argmax(places >= 0)
    return Respelt(places >= 0, (unmatched[first].as_py(), near[places[first]].as_py()))

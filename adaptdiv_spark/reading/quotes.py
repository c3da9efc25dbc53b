"""Follows the quotes of delimited text as Arrow's parser will, to find those that swallow rows."""

from typing import NamedTuple

import numpy as np

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.kernel import kernel

_QUOTE, _LINE_FEED, _RETURN, _SPACE = b'"\n\r '


class Quotes(NamedTuple):
    """Places are offsets of bytes, or -1."""

    whole_rows: int
    """The bytes before the row whose quote is still open at the end; all of them if none is."""
    stray: int
    """The first opening quote that no CSV writer would have put there."""
    breaks: int
    """The line breaks inside quoted fields."""
    breaks_between_rows: int
    """Those of fields whose every line would be a full row if quotes were ordinary text."""
    first_like_rows: int
    """The opening quote of the first such field."""


def follow_quotes(text: bytes, delimiter: str, holds_ids: Array) -> Quotes:
    """`text` is whole lines, and starts outside quotes. `holds_ids` is (columns,) bool.

    A quote is stray if text follows its partner, and the two enclose a line break or part of an id.
    """
    found = np.array([len(text), -1, 0, 0, -1])
    _follow(np.frombuffer(text, np.uint8), ord(delimiter), holds_ids, found)
    return Quotes(*found.tolist())


@kernel
def _follow(text: Array, delimiter: int, holds_ids: Array, found: Array) -> None:
    width, size = len(holds_ids), len(text)
    at = row = column = 0
    while at < size:
        if text[at] == _QUOTE:
            opening, breaks, like_rows, unquoted_column = at, 0, True, column
            at += 1
            while True:
                if at >= size:
                    found[0] = row
                    return
                letter = text[at]
                at += 1
                if letter == _QUOTE:
                    if at == size or text[at] != _QUOTE:
                        break
                    at += 1
                elif letter == delimiter:
                    unquoted_column += 1
                elif letter in (_LINE_FEED, _RETURN) and text[at - 2] not in (_LINE_FEED, _RETURN):
                    like_rows &= unquoted_column == width - 1
                    breaks, unquoted_column = breaks + 1, 0
            while at < size and text[at] == _SPACE and delimiter != _SPACE:
                at += 1
            ends = at == size or text[at] == delimiter or text[at] in (_LINE_FEED, _RETURN)
            if not ends and (breaks or (column < width and holds_ids[column])):
                found[1] = opening
                return
            found[2] += breaks
            if breaks and like_rows and unquoted_column == column:
                found[3] += breaks
                found[4] = opening if found[4] < 0 else found[4]
        while at < size and text[at] != delimiter and text[at] not in (_LINE_FEED, _RETURN):
            at += 1
        if at < size and text[at] == delimiter:
            column += 1
        else:
            row, column = at + 1, 0
        at += 1

"""All that the product knows of one metric."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["hits", "lists", "exposure", "correlation"]


@dataclass(frozen=True)
class Metric:
    """A measure of lists, with the words by which reports explain it.

    >>> length = Metric("List length", "The items in a list.", lambda batch: batch.sizes)
    >>> length.of, length.sign
    ('lists', 1)
    """

    name: str
    """In plain words."""
    meaning: str
    """One sentence."""
    function: Callable[..., Any]
    of: Kind = "lists"
    """What the function takes and gives.

    - `lists`: a `ListBatch`. It gives (users, lists), with NaN where a list has no such figure.
    - `hits`: (users, lists, k) bool and each user's number of relevant items, (users, 1). It gives
      (users, lists).
    - `exposure`: the number of lists that hold each item, the number of lists, and `ItemStats`.
      It gives one number for all lists together.
    - `correlation`: a `ListBatch`. It gives (users, lists) and (users,), both in [0, 1] or NaN. The
      metric is their rank correlation over users.
    """
    lower_is_better: bool = False
    is_share: bool = False
    """Whether reports show it as a percentage."""
    needs: Literal["attributes", "embeddings"] | None = None
    """It is left out where the job lacks these."""

    @property
    def sign(self) -> int:
        """+1, or -1 where lower is better."""
        return -1 if self.lower_is_better else 1

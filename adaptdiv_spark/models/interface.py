"""What every candidate model is: settings that `fit`, and the fitted arrays that score."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import numpy as np
from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

Shared = TypeVar("Shared")
Total = TypeVar("Total")
Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)

Items = slice | Array
"""A stretch of items, or their ascending numbers."""
ALL = slice(None)
Grid = dict[str, list[Any]]


@dataclass(frozen=True)
class ItemCounts:
    """For each item, the number of users whose history holds it: (items,) each."""

    seen: Array
    """With any weight."""
    weighted: Array
    """With a weight above 0."""
    positive: Array
    """With a positive row."""


class Kept(Protocol[Value_co]):
    """One value for each block, which stays where the block is."""

    def sum(self, work: Callable[[Value_co, Shared], Total], shared: Shared) -> Total:
        """As `TrainingData.sum`, over the values. `work` must not change them."""

    def keep(self, work: Callable[[Value_co, Shared], Total], shared: Shared) -> "Kept[Total]":
        """As `TrainingData.keep`, from the values."""

    def release(self) -> None:
        """Free the memory. The end of the job does so too."""


class TrainingData(Protocol):
    """The histories to learn from, in blocks on the engine. `fit` runs on the driver."""

    seed: int
    items: int
    """The number of items in the log or the catalogue. Histories number them from 0."""
    users: int
    counts: ItemCounts
    """`counts.seen.sum()` is the number of history rows."""

    @property
    def item_keys(self) -> Array:
        """(items,) uint64 hashes of their ids. Random draws should follow these, not numbers."""

    def sum(self, work: Callable[[Users, Shared], Total], shared: Shared) -> Total:
        """Run `work` on every block and add the results, in an order that the data fixes.

        Results are numbers, arrays, or tuples and dicts of them. `work` is a module's function.
        """

    def keep(self, work: Callable[[Users, Shared], Value], shared: Shared) -> Kept[Value]:
        """Run `work` on every block and keep the results, for passes that would repeat it."""

    def collect(self) -> Users:
        """Every history on the driver, in key order. Check the model's size limit first."""

    def features(self) -> sparse.csr_matrix:
        """(items, values), 1 where an item has a value of a catalogue attribute."""

    def embeddings(self) -> Array:
        """(items, dimensions) Item2Vec unit vectors, 0 for an item that has none."""

    def fit_spark_als(
        self, factors: int, iterations: int, regularization: float, alpha: float
    ) -> Array:
        """(items, factors) from the implicit ALS of `pyspark.ml`."""

    def progress(self, done: int, total: int) -> None:
        """Tell the user how many iterations are done."""


class Parts(NamedTuple):
    """Some users' scores as a sum of two terms, of which either may be missing."""

    vectors: Array | None
    """(users, width) float32, to be multiplied by `Model.vectors`."""
    extras: Rows | None
    """float32 values for a few items of each user, in any order. Alone, they are all there is."""


@dataclass(frozen=True)
class Model(ABC):
    """A fitted model. Its fields are arrays and plain numbers: they are saved and broadcast."""

    shapes: ClassVar[dict[str, str]] = {"known": "bool items"}
    """The type and the axes of array fields, for `validate`. Those of base classes count too."""

    known: Array
    """(items,) bool: the items that the model can score. No other item becomes a candidate."""

    def serves(self, users: Users) -> Array:
        """(users,) bool. The others get popular items. By default: a known item weighs above 0."""
        history = users.history
        return history.where((history.values > 0) & self.known.take(history.items)).lengths > 0

    @abstractmethod
    def encode(self, users: Users) -> Any:
        """One row for each served user, in an array or a sparse matrix. Called once a block."""

    @abstractmethod
    def score(self, encoded: Any, items: Items = ALL) -> Array:
        """A new, C-ordered (users, items) float32 array for a few hundred rows of `encode`.

        Higher is better. Every score is finite. A large catalogue is scored a stretch at a time.
        """

    def parts(self, encoded: Any) -> Parts | None:
        """The same scores in a form whose best items can be found without scoring them all."""
        return None

    def vectors(self) -> Array | None:
        """(items, width) float32, for a model whose `parts` have vectors."""
        return None

    def offers_only_links(self, encoded: Any) -> Array | None:
        """(users,) bool: those for whom a score of 0 or less is no candidate."""
        return None

    def contributions(self, user: Users, items: Array) -> Array | None:
        """(items, rows): each history row's share of one user's scores, where they are a sum."""
        return None

    def validate(self) -> None:
        """Raise a `ValueError` unless the fields are finite and fit each other."""
        for field in fields(self):
            value = np.asarray(getattr(self, field.name))
            if value.dtype.kind == "f" and not np.isfinite(value).all():
                raise ValueError(f"{field.name} is not finite")
            if field.type in (int, float) and (value.ndim or value.dtype.kind not in "iuf"):
                raise ValueError(f"{field.name} is not a number")
        lengths: dict[str, int] = {}
        for base in reversed(type(self).__mro__):
            for name, shape in vars(base).get("shapes", {}).items():
                array, (kind, *axes) = getattr(self, name), shape.split()
                if not isinstance(array, np.ndarray) or array.dtype != kind:
                    raise ValueError(f"{name} is not an array of {kind}")
                named = zip(axes, array.shape, strict=False)
                expected = tuple(lengths.setdefault(*axis) for axis in named)
                if array.ndim != len(axes) or array.shape != expected:
                    raise ValueError(f"{name} has the shape {array.shape}, not {' by '.join(axes)}")


class Trainer(Section, ABC):
    """A model's settings: the table `[candidates.<name>]` of the config."""

    model_type: ClassVar[type[Model]]
    """What `fit` returns."""
    scores_from_history: ClassVar[bool] = False
    """Whether scores follow the weights of today's history, so that a half-life has an effect."""
    grid: ClassVar[list[Grid]] = []
    """The main settings for `tune` to try: every combination within each of these tables."""

    @property
    def needs_embeddings(self) -> bool:
        """Whether `fit` calls `TrainingData.embeddings`."""
        return False

    def check(self) -> None:
        """Raise an `InputError` if a library that `fit` needs is missing. Runs before reading."""
        return

    def model_bytes(self, data: TrainingData) -> int:
        """About what the fitted model takes, of which every Python worker holds a copy."""
        return 0

    def check_size(self, data: TrainingData) -> None:
        """Raise an `InputError` if the counts are past a limit. Runs before any model trains."""
        return

    @abstractmethod
    def fit(self, data: TrainingData) -> Model:
        """Learn from the histories. The same data and seed give the same model."""

"""What every candidate model is: settings that `fit`, and the fitted arrays that score."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, TypeVar

from scipy import sparse

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.history import Users

Shared = TypeVar("Shared")
Total = TypeVar("Total")
Value = TypeVar("Value")
Value_co = TypeVar("Value_co", covariant=True)

ALL = slice(None)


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

    def keep(self, work: Callable[[Value_co, Shared], Value], shared: Shared) -> "Kept[Value]":
        """As `TrainingData.keep`, from the values."""

    def release(self) -> None:
        """Free the memory. The end of the job does so too."""


class TrainingData(Protocol):
    """The histories to learn from, in blocks on the executors. `fit` runs on the driver."""

    seed: int
    items: int
    """The number of items in the log or the catalogue. Histories number them from 0."""
    users: int
    counts: ItemCounts
    """`counts.seen.sum()` is the number of history rows."""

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


@dataclass(frozen=True)
class Model(ABC):
    """A fitted model. Its fields are arrays and plain numbers: they are saved and broadcast."""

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
    def score(self, encoded: Any, items: slice = ALL) -> Array:
        """A new, C-ordered (users, items) float32 array for a few hundred rows of `encode`.

        Higher is better. Every score is finite. A large catalogue is scored a stretch at a time.
        """


class Trainer(Section, ABC):
    """A model's settings: the table `[candidates.<name>]` of the config."""

    model_type: ClassVar[type[Model]]
    """What `fit` returns."""
    scores_from_history: ClassVar[bool] = False
    """Whether scores follow the weights of today's history, so that a half-life has an effect."""

    @property
    def needs_embeddings(self) -> bool:
        """Whether `fit` calls `TrainingData.embeddings`."""
        return False

    def check(self) -> None:
        """Raise an `InputError` if a library that `fit` needs is missing. Runs before reading."""
        return

    @abstractmethod
    def fit(self, data: TrainingData) -> Model:
        """Learn from the histories. The same data and seed give the same model."""

"""What every model promises to the rest of the program, as tests for pytest.

class TestMine(model_contract.ModelContract):
    model = "my_package.models:Mine"
    settings = {"factors": 8}

Training data without an engine, and a small click log to fill it with.
"""

import dataclasses
import functools
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike
from scipy import sparse

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array, starts_of
from adaptdiv_spark.engine.interface import add
from adaptdiv_spark.models import import_trainer
from adaptdiv_spark.models.feedback import MAX_WEIGHT
from adaptdiv_spark.models.interface import ItemCounts, Model, Trainer
from adaptdiv_spark.models.saving import TrainedModel, read_model, write_model
from adaptdiv_spark.users.history import Users
from adaptdiv_spark.users.rows import Rows

TASTES = 3
ITEMS = 63
COLD = [0, 31, 62]
"""Items of the catalogue, one of each taste, that the log lacks."""


class Values(list[Any]):
    """A `Kept` in this process."""

    def sum(self, work: Callable[[Any, Any], Any], shared: Any) -> Any:
        return functools.reduce(add, self.keep(work, shared))

    def keep(self, work: Callable[[Any, Any], Any], shared: Any) -> "Values":
        return Values(work(value, shared) for value in self)

    def release(self) -> None:
        self.clear()


class InMemory:
    """A `TrainingData` whose blocks lie in this process."""

    def __init__(
        self,
        users: Users,
        items: int,
        features: sparse.csr_matrix | None = None,
        embeddings: Array | None = None,
        seed: int = 0,
        blocks: int = 3,
    ) -> None:
        history = users.history
        self.everyone, self.seed, self.items, self.users = users, seed, items, history.users
        self.item_keys = hashing.mix(np.arange(items, dtype=np.uint64), 7)
        kinds = (history.items, history.items[history.values > 0], history.items[history.positive])
        self.counts = ItemCounts(*(np.bincount(rows, minlength=items) for rows in kinds))
        self._features = sparse.csr_matrix((items, 0)) if features is None else features
        self._embeddings = embeddings
        self._blocks = Values(map(users.take, np.array_split(np.arange(self.users), blocks)))

    def sum(self, work: Callable[[Users, Any], Any], shared: Any) -> Any:
        return self._blocks.sum(work, shared)

    def keep(self, work: Callable[[Users, Any], Any], shared: Any) -> Values:
        return self._blocks.keep(work, shared)

    def collect(self) -> Users:
        return self.everyone

    def features(self) -> sparse.csr_matrix:
        return self._features

    def embeddings(self) -> Array:
        return unit_vectors(self.items) if self._embeddings is None else self._embeddings

    def fit_spark_als(
        self, factors: int, iterations: int, regularization: float, alpha: float
    ) -> Array:
        raise RuntimeError("pyspark.ml needs the spark engine")

    def progress(self, done: int, total: int) -> None:
        assert 1 <= done <= total


def users_of(
    weights: ArrayLike, shown: Array | None = None, salt: int = 0, times: Array | None = None
) -> Users:
    """Users from dense (users, items) tables. `shown` marks more rows, whose weight may be 0."""
    table = np.asarray(weights, np.float32)
    present = (table != 0) if shown is None else (table != 0) | shown
    items, values = present.nonzero()[1].astype(np.int32), table[present]
    when = None if times is None else np.asarray(times, float)[present]
    history = Rows(starts_of(present.sum(axis=1)), items, values, values > 0, when)
    return Users(np.sort(hashing.mix(np.arange(len(table), dtype=np.uint64), salt)), history)


def unit_vectors(items: int, dimensions: int = 4, seed: int = 0) -> Array:
    vectors = np.random.default_rng(seed).normal(size=(items, dimensions))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def taste_of(numbers: ArrayLike) -> Array:
    return np.asarray(numbers) % TASTES


def clicks(users: int = 600, seed: int = 0) -> tuple[Array, Array]:
    """(weights, shown): users click items of their own taste, and pass over a few others."""
    random = np.random.default_rng(seed)
    suits = taste_of(range(users))[:, None] == taste_of(range(ITEMS))
    draws = random.random((users, ITEMS))
    draws[:, COLD] = 1
    weights = (draws < np.where(suits, 0.4, 0.01)) * random.integers(1, 3, draws.shape)
    return weights.astype(np.float32), ~suits & (draws < 0.1)


def click_data(seed: int = 0) -> InMemory:
    """The clicks as training data, with taste as the items' one attribute."""
    features = sparse.csr_matrix(np.eye(TASTES, dtype=np.float32)[taste_of(range(ITEMS))])
    return InMemory(users_of(*clicks()), ITEMS, features, seed=seed)


_DATA = click_data()
_USERS = _DATA.everyone


def scores_of(model: Model, users: Users) -> Array:
    return model.score(model.encode(users))


class ModelContract:
    model: ClassVar[str]
    """As in `candidates.model`."""
    settings: ClassVar[dict[str, Any]] = {}

    @classmethod
    def trainer(cls) -> Trainer:
        return import_trainer(cls.model)(**cls.settings)

    @classmethod
    @functools.cache
    def fitted(cls) -> Model:
        cls.trainer().check()
        cls.trainer().check_size(_DATA)
        return cls.trainer().fit(_DATA)

    def test_scores_are_a_new_finite_float32_table(self) -> None:
        model = self.fitted()
        model.validate()
        encoded = model.encode(_USERS)
        scores = model.score(encoded)
        assert type(model) is self.trainer().model_type
        assert len(model.known) == ITEMS
        assert (scores.shape, scores.dtype) == ((_DATA.users, ITEMS), np.float32)
        assert scores.flags.c_contiguous
        assert np.isfinite(scores).all()
        before = scores.copy()
        scores[:] = -np.inf
        np.testing.assert_array_equal(model.score(encoded), before)

    def test_some_items_score_as_among_all(self) -> None:
        model = self.fitted()
        encoded = model.encode(_USERS)
        for items in (slice(17, 34), slice(51, 68), np.array([2, 3, 40], np.int32)):
            scores = model.score(encoded, items)
            assert scores.flags.c_contiguous
            np.testing.assert_allclose(scores, model.score(encoded)[:, items], atol=1e-4)

    def test_scores_do_not_depend_on_who_shares_the_block(self) -> None:
        model, some = self.fitted(), np.array([7, 3, 500])
        expected = scores_of(model, _USERS)[some]
        np.testing.assert_allclose(scores_of(model, _USERS.take(some)), expected, atol=1e-4)
        np.testing.assert_allclose(model.score(model.encode(_USERS)[some]), expected, atol=1e-4)

    def test_a_block_with_nobody_to_serve(self) -> None:
        assert scores_of(self.fitted(), _USERS.take(np.arange(0))).shape == (0, ITEMS)

    def test_parts_add_up_to_the_scores(self) -> None:
        model = self.fitted()
        encoded = model.encode(_USERS)
        if parts := model.parts(encoded):
            total = np.zeros((_DATA.users, ITEMS))
            if parts.vectors is not None:
                total += parts.vectors @ np.transpose(model.vectors())  # type: ignore[arg-type]
            if parts.extras:
                total[parts.extras.owners, parts.extras.items] += parts.extras.values
            np.testing.assert_allclose(total, model.score(encoded), atol=1e-4)

    def test_contributions_add_up_to_the_scores(self) -> None:
        model, user, items = self.fitted(), _USERS.take(np.array([4])), np.arange(1, 30)
        if (shares := model.contributions(user, items)) is not None:
            assert shares.shape == (len(items), len(user.history.items))
            np.testing.assert_allclose(
                shares.sum(axis=1), scores_of(model, user)[0, items], atol=1e-3
            )

    def test_the_model_is_saved_and_sent_whole(self, tmp_path: Path) -> None:
        ids = pa.array([f"{item:02}" for item in range(ITEMS)])
        write_model(TrainedModel(self.model, self.settings, ids, self.fitted()), tmp_path)
        expected = scores_of(self.fitted(), _USERS)
        for model in (read_model(tmp_path, "it").model, pickle.loads(pickle.dumps(self.fitted()))):
            np.testing.assert_array_equal(scores_of(model, _USERS), expected)

    def test_the_same_seed_gives_the_same_model(self) -> None:
        again = self.trainer().fit(click_data())
        np.testing.assert_equal(dataclasses.asdict(again), dataclasses.asdict(self.fitted()))

    def test_the_grid_holds_valid_settings(self) -> None:
        for grid in self.trainer().grid:
            for key, values in grid.items():
                for value in values:
                    type(self.trainer())(**self.settings | {key: value})

    def test_the_smallest_logs_and_the_largest_weight_give_finite_scores(self) -> None:
        huge = clicks(20)[0]
        huge[0, 3] = MAX_WEIGHT
        for weights in ([[1]], [[1, 1], [0, 0]], [[1, -1, 0], [0, 0, 2]], huge):
            users = users_of(weights)
            model = self.trainer().fit(InMemory(users, len(weights[0])))
            model.validate()
            served = users.take(np.flatnonzero(model.serves(users)))
            assert len(served.keys)
            assert np.isfinite(scores_of(model, served)).all()


class PersonalModelContract(ModelContract):
    """For a model that learns what each user likes."""

    def test_the_model_finds_each_users_taste(self) -> None:
        assert self._share_that_suits(_USERS, clicks()[0]) > 0.7  # chance gives 1/3

    def test_the_model_serves_users_that_it_never_saw(self) -> None:
        weights, shown = clicks(90, seed=1)
        strangers = users_of(weights, shown, salt=1)
        assert not np.isin(strangers.keys, _USERS.keys).any()
        assert self.fitted().serves(strangers).all()
        assert self._share_that_suits(strangers, weights) > 0.7

    def test_a_user_without_a_click_is_not_served(self) -> None:
        users = users_of(np.outer([0, -1, 1], np.arange(ITEMS) == 5), np.arange(ITEMS) == 5, salt=1)
        assert self.fitted().serves(users).tolist() == [False, False, True]

    def test_scores_follow_the_weights_of_the_history_if_it_says_so(self) -> None:
        if self.trainer().scores_from_history:
            weights = np.zeros((2, ITEMS))
            weights[0, [3, 4]], weights[1, [3, 4]] = (1, 1e-20), (1e-20, 1)
            scores = scores_of(self.fitted(), users_of(weights))
            lead = scores[:, 6:60:3].mean(axis=1) - scores[:, 7:60:3].mean(axis=1)
            assert lead[0] > lead[1]

    def _share_that_suits(self, users: Users, weights: Array) -> float:
        """The share of the best three unseen items that have the user's taste."""
        model = self.fitted()
        scores = np.where(model.known & (weights == 0), scores_of(model, users), -np.inf)
        best = np.argsort(-scores, axis=1)[:, :3]
        return float(np.mean(taste_of(best) == taste_of(range(len(best)))[:, None]))

"""What every model promises to the rest of the program, as tests for pytest.

class TestMine(model_contract.ModelContract):
    model = "my_package.models:Mine"
    settings = {"factors": 8}
"""

import dataclasses
import functools
import pickle
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.feedback import MAX_WEIGHT
from adaptdiv_spark.models.interface import Model, Trainer
from adaptdiv_spark.models.naming import import_trainer
from adaptdiv_spark.models.saving import TrainedModel, read_model, write_model
from adaptdiv_spark.testing.in_memory import ITEMS, InMemory, click_data, clicks, taste_of, users_of
from adaptdiv_spark.users.history import Users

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

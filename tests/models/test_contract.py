"""What every model in `Trainers` promises to the rest of the program."""

import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest
from in_memory import COLD, ITEMS, InMemory, click_data, clicks, taste_of, unit_vectors, users_of

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.models.one_machine import OneMachineTrainer
from adaptdiv_spark.users.history import Users

TRAINERS = dict(Trainers())
LEARNT = [name for name in TRAINERS if name not in ("random", "popularity")]
ONE_MACHINE = [name for name in TRAINERS if isinstance(TRAINERS[name], OneMachineTrainer)]
DATA = click_data()

every_model = pytest.mark.parametrize("name", TRAINERS)
every_learnt_model = pytest.mark.parametrize("name", LEARNT)


@functools.cache
def fitted(name):
    TRAINERS[name].check()
    return TRAINERS[name].fit(DATA)


def scores_of(model, users):
    return model.score(model.encode(users))


def share_that_suits(model, users, weights):
    """The share of the best three unseen items that have the user's taste."""
    scores = np.where(model.known & (weights == 0), scores_of(model, users), -np.inf)
    best = np.argsort(-scores, axis=1)[:, :3]
    return np.mean(taste_of(best) == taste_of(range(len(best)))[:, None])


@every_model
def test_scores_are_a_new_finite_float32_table(name):
    model = fitted(name)
    encoded = model.encode(DATA.everyone)
    scores = model.score(encoded)
    assert type(model) is TRAINERS[name].model_type
    assert (model.known.shape, model.known.dtype) == ((ITEMS,), bool)
    assert (scores.shape, scores.dtype) == ((DATA.users, ITEMS), np.float32)
    assert scores.flags.c_contiguous
    assert np.isfinite(scores).all()
    before = scores.copy()
    scores[:] = -np.inf
    np.testing.assert_array_equal(model.score(encoded), before)


@every_model
def test_stretches_of_items_score_as_the_whole(name):
    model = fitted(name)
    encoded = model.encode(DATA.everyone)
    parts = [model.score(encoded, slice(first, first + 17)) for first in range(0, ITEMS, 17)]
    assert all(part.flags.c_contiguous for part in parts)
    np.testing.assert_allclose(np.hstack(parts), model.score(encoded), atol=1e-4)


@every_model
def test_scores_do_not_depend_on_who_shares_the_block(name):
    model, some = fitted(name), np.array([7, 3, 500])
    everyone = scores_of(model, DATA.everyone)
    np.testing.assert_allclose(
        scores_of(model, DATA.everyone.take(some)), everyone[some], atol=1e-4
    )
    np.testing.assert_allclose(
        model.score(model.encode(DATA.everyone)[5:9]), everyone[5:9], atol=1e-4
    )


@every_model
def test_a_block_with_nobody_to_serve(name):
    assert scores_of(fitted(name), DATA.everyone.take(np.arange(0))).shape == (0, ITEMS)


@every_model
def test_a_model_survives_saving_without_pickle(name, tmp_path):
    model = fitted(name)
    fields = dataclasses.asdict(model)
    arrays = {key: value for key, value in fields.items() if type(value) is np.ndarray}
    plain = {key: value for key, value in fields.items() if type(value) in (int, float, str)}
    np.savez(tmp_path / "model.npz", **arrays)
    with np.load(tmp_path / "model.npz", allow_pickle=False) as saved:
        loaded = type(model)(**saved, **plain)
    np.testing.assert_array_equal(scores_of(loaded, DATA.everyone), scores_of(model, DATA.everyone))


@every_model
def test_the_same_seed_gives_the_same_model(name):
    again = TRAINERS[name].fit(click_data())
    np.testing.assert_equal(dataclasses.asdict(again), dataclasses.asdict(fitted(name)))


@every_learnt_model
def test_a_model_finds_each_users_taste(name):
    assert share_that_suits(fitted(name), DATA.everyone, clicks()[0]) > 0.7  # chance gives 1/3


@every_learnt_model
def test_a_model_serves_users_that_it_never_saw(name):
    weights, shown = clicks(90, seed=1)
    strangers = users_of(weights, shown, salt=1)
    assert not np.isin(strangers.keys, DATA.everyone.keys).any()
    assert fitted(name).serves(strangers).all()
    assert share_that_suits(fitted(name), strangers, weights) > 0.7


@every_learnt_model
def test_a_user_without_a_click_is_not_served(name):
    weights = np.zeros((3, ITEMS))
    weights[1, 5], weights[2, 5] = -1, 1
    users = users_of(weights, np.arange(ITEMS) == 5, salt=1)
    assert fitted(name).serves(users).tolist() == [False, False, True]


@every_learnt_model
def test_only_lightfm_knows_items_outside_the_log(name):
    assert fitted(name).known[COLD].tolist() == [name == "lightfm"] * len(COLD)
    assert np.delete(fitted(name).known, COLD).all()


@pytest.mark.parametrize("name", [name for name in LEARNT if TRAINERS[name].scores_from_history])
def test_scores_follow_the_weights_of_the_history(name):
    weights = np.zeros((2, ITEMS))
    weights[0, [3, 4]], weights[1, [3, 4]] = (1, 1e-20), (1e-20, 1)
    scores = scores_of(fitted(name), users_of(weights))
    lead = scores[:, 6:60:3].mean(axis=1) - scores[:, 7:60:3].mean(axis=1)
    assert lead[0] > lead[1]


@every_learnt_model
@pytest.mark.parametrize("weights", [[[1]], [[1, 1], [0, 0]], [[1, -1, 0], [0, 0, 2]]])
def test_the_smallest_logs_train(name, weights):
    users, items = users_of(weights), len(weights[0])
    model = TRAINERS[name].fit(InMemory(users, items, embeddings=unit_vectors(items)))
    served = users.take(np.flatnonzero(model.serves(users)))
    assert len(served.keys)
    assert np.isfinite(scores_of(model, served)).all()


@pytest.mark.parametrize("name", [*ONE_MACHINE, "rank_als"])
def test_a_log_without_feedback_is_refused(name):
    with pytest.raises(InputError, match="nothing to learn from"):
        TRAINERS[name].fit(InMemory(users_of([[0, -1]]), 2))


@pytest.mark.parametrize("name", ["bpr", "soft_margin", "fm"])
def test_a_diverged_model_is_refused(name):
    with pytest.raises(InputError, match="diverged.*learning_rate"):
        type(TRAINERS[name])(learning_rate=1, regularization=0.01).fit(DATA)


class Unmoved(InMemory):
    """A log that claims a size, and fails the test if it is read."""

    def __init__(self, users, items, users_an_item):
        super().__init__(users_of([[1]]), items)
        counts = np.full(items, users_an_item)
        self.users, self.counts = users, type(self.counts)(counts, counts, counts)

    def collect(self):
        pytest.fail("collected a log that is past the limit")

    def sum(self, work, shared):
        pytest.fail("passed over a log that is past the limit")


@pytest.mark.parametrize("name", ONE_MACHINE)
def test_too_many_rows_are_refused_before_any_is_read(name):
    assert TRAINERS[name].name == name
    with pytest.raises(InputError, match=f"{name} trains on one machine.*30,000,000.*als"):
        TRAINERS[name].fit(Unmoved(100_000, 1_000, 30_000))


@pytest.mark.parametrize("name", [*ONE_MACHINE, "rank_als"])
def test_too_large_a_model_is_refused_before_any_row_is_read(name):
    with pytest.raises(InputError, match="4,000,000 items.*limit.*als"):
        TRAINERS[name].fit(Unmoved(100_000, 4_000_000, 1))


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("item_knn", "implicit", "implicit"),
        ("bpr", "cornac", "cornac"),
        ("fm", "lightfm", "lightfm"),
        ("lightfm", "lightfm", "lightfm"),
        ("recnet", "optax", "jax"),
    ],
)
def test_a_missing_extra_gives_the_install_command(name, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'{name} needs {module}.*pip install "\.\[{extra}\]"'):
        TRAINERS[name].check()


def test_importing_and_checking_the_models_loads_no_extra():
    program = (
        "import sys; from adaptdiv_spark.models import Trainers\n"
        "for _, trainer in Trainers(): trainer.check()\n"
        "print(*{'jax', 'implicit', 'cornac', 'lightfm', 'gensim', 'pyspark'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


def test_random_scores_depend_on_the_seed_and_the_key_alone():
    scores = scores_of(fitted("random"), DATA.everyone)
    other_histories = Users(DATA.everyone.keys, users_of(*clicks(seed=1)).history)
    np.testing.assert_array_equal(scores_of(fitted("random"), other_histories), scores)
    reseeded = scores_of(TRAINERS["random"].fit(click_data(seed=1)), DATA.everyone)
    assert abs(np.corrcoef(scores.ravel(), reseeded.ravel())[0, 1]) < 0.03
    assert len(set(scores.argmax(axis=1))) == ITEMS


def test_popularity_counts_users_with_a_positive_row():
    scores = scores_of(fitted("popularity"), DATA.everyone)
    assert (scores == (clicks()[0] > 0).sum(axis=0)).all()


def test_lightfm_places_an_item_without_history_by_its_attributes():
    best_cold = np.take(COLD, scores_of(fitted("lightfm"), DATA.everyone)[:, COLD].argmax(axis=1))
    assert np.mean(taste_of(best_cold) == taste_of(range(DATA.users))) > 0.95

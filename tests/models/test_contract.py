"""Every model of `Trainers` against the contract, and what only some of them promise."""

import subprocess
import sys

import numpy as np
import pytest

from adaptdiv_spark.errors import InputError
from adaptdiv_spark.models import Trainers
from adaptdiv_spark.models.feedback import OneMachineTrainer
from adaptdiv_spark.testing.model_contract import (
    COLD,
    ITEMS,
    InMemory,
    ModelContract,
    PersonalModelContract,
    click_data,
    clicks,
    scores_of,
    taste_of,
    users_of,
)
from adaptdiv_spark.users.history import Users

TRAINERS = dict(Trainers())
LEARNT = [name for name in TRAINERS if name not in ("random", "popularity", "trending")]
ONE_MACHINE = [name for name in TRAINERS if isinstance(TRAINERS[name], OneMachineTrainer)]
DATA = click_data()
CONTRACTS = {
    name: type(name, (PersonalModelContract if name in LEARNT else ModelContract,), {"model": name})
    for name in TRAINERS
}
globals().update({f"Test_{name}": contract for name, contract in CONTRACTS.items()})


def fitted(name):
    return CONTRACTS[name].fitted()


@pytest.mark.parametrize("name", LEARNT)
def test_only_lightfm_knows_items_outside_the_log(name):
    assert fitted(name).known[COLD].tolist() == [name == "lightfm"] * len(COLD)
    assert np.delete(fitted(name).known, COLD).all()


@pytest.mark.parametrize("name", LEARNT)
def test_one_more_row_hardly_moves_the_other_users_scores(name):
    """LightFM's ranking losses are the exception: the library draws their negatives."""
    trainer = TRAINERS[name].model_copy(update={"loss": "logistic"} if name == "lightfm" else {})
    weights, shown = clicks()
    more = weights.copy()
    more[-1, np.flatnonzero(weights[-1] == 0)[2]] = 1
    before, after = (
        scores_of(trainer.fit(InMemory(users_of(one, shown), ITEMS)), DATA.everyone)[:-1]
        for one in (weights, more)
    )
    assert 0 < np.std(after - before) < 0.03 * np.std(before)


@pytest.mark.parametrize("name", [*ONE_MACHINE, "rank_als", "graph", "blend"])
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
        TRAINERS[name].check_size(Unmoved(100_000, 1_000, 30_000))


@pytest.mark.parametrize("name", [*ONE_MACHINE, "rank_als"])
def test_too_large_a_model_is_refused_before_any_row_is_read(name):
    with pytest.raises(InputError, match="4,000,000 items.*limit.*als"):
        TRAINERS[name].check_size(Unmoved(100_000, 4_000_000, 1))


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("item_knn", "implicit", "implicit"),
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
        "print(*{'jax', 'implicit', 'lightfm', 'pyspark'} & set(sys.modules))"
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

"""Every combination of rules, on seeded worlds, against plain statements."""

from collections import Counter

import numpy as np
import pytest

from adaptdiv_spark.rerank.lists import RESERVED
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from tests.rerank.stated import OBJECTIVES, assert_as_stated, lists_of
from tests.world import World

USERS, ITEMS, LENGTH = 10, 45, 7


def ruled_world(seed, new_items):
    """Each rule is on in about half of the worlds."""
    random = np.random.default_rng(seed)

    def some(most, among=ITEMS):
        return set(random.integers(0, among, random.integers(1, most + 1)).tolist())

    rules = [
        {"caps": random.integers(0, 3, 3).tolist()},
        {"ineligible": some(8)},
        {"blocked": [some(9) for _ in range(USERS)]},
        {"disliked": [some(4) for _ in range(USERS)]},
        {"boost": random.choice([0, 0, 0.3, -0.2, -50], ITEMS).tolist()},
        {
            "markets": [some(7, 3) for _ in range(ITEMS)],
            "countries": [some(2, 3) for _ in range(USERS - 1)] + [{9}],
        },
        {
            "ignored": [{i: int(random.integers(1, 4)) for i in some(20)} for _ in range(USERS)],
            "penalty": 0.25,
            "max_shown": [None, 1, 3][random.integers(3)],
        },
    ]
    world = World.random(
        seed,
        depth=int(random.choice([7, 30])),
        exclude=random.choice(["all", "positive", "none"]),
        importance=[2, 0, 0.5],
        **{key: value for rule in rules if random.random() < 0.5 for key, value in rule.items()},
    )
    ranks, world.reserves = iter(random.permutation(LENGTH) + 1), []
    for count in random.integers(1, 3, random.integers(0, 4)).tolist():
        items = {i for i in some(random.choice([1, 4, 20])) if new_items or world.popularity[i]}
        own = [int(next(ranks)) for _ in range(random.integers(0, count + 1))]
        world.reserves.append((items, count, own))
    rerank = Rerank(
        **OBJECTIVES[seed % len(OBJECTIVES)],
        count=LENGTH,
        min_profile=3,
        novelty_weight=random.choice([0, 0.1]),
        length_discount=0.5,
        scaling=random.choice(["minmax", "none"]),
    )
    return world, rerank


def test_rules_combine_as_stated():
    for seed in range(70):
        assert_as_stated(*ruled_world(seed, new_items=False))


def test_no_rule_is_broken_and_only_a_bar_leaves_a_list_short_or_a_reserve_unmet():
    for seed in range(100, 250):
        world, rerank = ruled_world(seed, new_items=True)
        prices = np.random.default_rng(seed).random((1, ITEMS))
        priced = SettingArrays.of([rerank])._replace(penalties=prices, noise=np.array([0.05]))
        lists = world.reranker(rerank).lists(priced)
        for user, row in enumerate(lists.items[:, 0].tolist()):
            items, allowed = row[: lists.sizes[user, 0]], world.allowed(user)
            assert len(allowed & {*items}) == len(items) == LENGTH - row.count(-1)
            assert world.keeps_caps(items)
            others = allowed - {*items}
            assert len(items) == LENGTH or not any(world.keeps_caps([*items, i]) for i in others)

            sources = lists.sources[user, 0]
            wanted = set().union(*(reserve[0] for reserve in world.reserves))
            for number, (members, count, ranks) in enumerate(world.reserves):
                placed = len(items) < LENGTH or all(row[rank - 1] in members for rank in ranks)
                if len(members & {*items}) < count or not placed:
                    kept = [item for item in items if item in wanted]
                    assert not any(world.keeps_caps([*kept, i]) for i in others & members)
                assert {*np.compress(sources == RESERVED + number, row)} <= members


def test_settings_tried_together_keep_the_rules_as_each_alone():
    for seed in range(8):
        world, rerank = ruled_world(seed, new_items=True)
        reranks = [rerank.model_copy(update={"relevance_weight": w}) for w in np.linspace(0, 1, 7)]
        together = world.reranker(rerank).lists(SettingArrays.of([None, *reranks]))
        for number, one in enumerate(reranks, 1):
            assert (
                together.items[:, number].tolist() == lists_of(world, one)[1].items[:, 0].tolist()
            )


def in_order(reserves, **fields):
    """One user, whose candidates are the items 0 to 5 in that order. Two are picked from."""
    brands = [{"a"}, {"b"}, {"c"}, {"d"}, {"e"}, {"a"}]
    scores = {item: -item for item in range(6)}
    world = World([brands], [{}], [scores], depth=3, reserves=reserves, **fields)
    return lists_of(world, Rerank(method="none", count=3, novelty_weight=0))[0][0]


@pytest.mark.parametrize(
    ("reserves", "fields", "expected"),
    [
        ([({5}, 1, [2])], {}, [0, 5, 1]),
        ([({0}, 1, [3])], {}, [1, 2, 0]),
        ([({5}, 1, [3])], {"caps": [1]}, [1, 2, 5]),
        ([({5}, 1, [1])], {"blocked": [{5}]}, [0, 1, 2]),
        ([({5}, 1, [3])], {"blocked": [{1, 2, 3, 4}]}, [0, 5]),
        ([({5}, 1, [])], {"caps": [1]}, [1, 2, 5]),
        ([({1, 4}, 1, [])], {}, [0, 1, 2]),
        ([({2, 4}, 2, [])], {}, [0, 4, 2]),
        ([({4, 5}, 1, [1]), ({4}, 1, [3])], {}, [5, 0, 4]),
    ],
)
def test_worked_reserves(reserves, fields, expected):
    assert in_order(reserves, **fields) == expected


def with_new_items(tastes, new_kinds):
    """Items 0 to 2 are of the kinds 0 to 2, and each user has one. The others are new."""
    kinds = [{kind} for kind in (0, 1, 2, *new_kinds)]
    new = set(range(3, len(kinds)))
    world = World([kinds], [{i: 1} for i in tastes], [{}] * len(tastes), reserves=[(new, 1, [1])])
    return [items[0] for items in lists_of(world, Rerank(count=2))[0]]


def test_new_items_go_to_users_of_their_kind_and_share_them():
    tastes, kinds = [0] * 800 + [1] * 200, [0, 0, 0, 0, 1, 1]
    firsts = with_new_items(tastes, kinds)
    assert [kinds[item - 3] for item in firsts] == tastes
    assert [Counter(firsts)[item] for item in range(3, 9)] == pytest.approx(
        [200] * 4 + [100] * 2, rel=0.2
    )


def test_a_new_item_that_suits_everybody_does_not_take_every_place():
    shown = Counter(with_new_items([0] * 900, [0, 1, 2]))
    assert [shown[item] for item in (3, 4, 5)] == pytest.approx([300] * 3, rel=0.2)

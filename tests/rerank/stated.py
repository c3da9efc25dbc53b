"""A world's lists by the formulas, to hold the product's against."""

import math
from functools import partial

import numpy as np
import pytest

from adaptdiv_spark.rerank import objectives
from adaptdiv_spark.rerank.lists import RESERVED, SOURCE_NAMES
from adaptdiv_spark.rerank.settings import SettingArrays
from tests import formulas

OBJECTIVES = [{"method": one.method, "redundancy": one.redundancy} for one in objectives.OBJECTIVES]


def lists_of(world, rerank):
    lists = world.reranker(rerank).lists(SettingArrays.of([rerank]))
    return [items[items >= 0].tolist() for items in lists.items[:, 0]], lists


def stated_list(world, rerank, user, sims):
    """The user's list, as `formulas.with_reserves` gives it."""
    attributes, profiles, popularity = world.attributes, world.profiles, world.popularity
    importance = np.array(world.importance or [1] * len(attributes), float)
    weights = [formulas.user_weights(attribute, profiles, rerank)[user] for attribute in attributes]
    everyone = [item for profile in profiles for item in profile]
    variety = partial(
        formulas.variety,
        rerank=rerank,
        attributes=attributes,
        sims=sims,
        weights=weights * importance / importance.mean(),
        interests=[formulas.shares(a, profiles[user] or everyone) for a in attributes],
    )
    classed = [len(profile) for profile in profiles if len(profile) >= rerank.min_profile]
    shortness = np.median(classed) / len(profiles[user]) if len(profiles[user]) in classed else 1
    trade = 1 if rerank.method == "none" else rerank.fixed_weight

    def gain(item, relevance, picks):
        relevance += world.boost[item] if world.boost else 0
        relevance -= world.penalty * world.ignored[user].get(item, 0) if world.ignored else 0
        return (
            trade * shortness**rerank.length_discount * relevance
            + (1 - trade) * variety(item, picks)
            + rerank.novelty_weight * (1 - popularity[item] / max(popularity.max(), 1))
        )

    def fill(places, wanted, reserve):
        offered = (
            world.candidates[user] if world.candidates[user].keys() - world.ineligible else None
        )
        sources, depth, allowed = ("model", "popular"), world.depth, world.allowed(user)
        if reserve:
            sources, allowed = ("reserve", "reserve"), allowed & reserve[0]
            depth = math.ceil(depth * reserve[1] / rerank.count)
        scores, scaled = (offered, dict(enumerate(popularity))), (rerank.scaling != "none", True)
        offers = list(zip(scores, scaled, sources, strict=True))
        formulas.greedy(places, wanted, offers, depth, gain, allowed, world.keeps_caps)

    reserves = [(items - world.ineligible, *rest) for items, *rest in world.reserves]
    return formulas.with_reserves(rerank.count, reserves, fill)


def assert_only_last_places_given_up(world, rows, places):
    """For several reserves without ranks. That they are met is another test's matter."""
    wanted = set().union(*(reserve[0] for reserve in world.reserves))
    assert {place for place in places if place and place[1] == "reserve"} <= {*rows}
    assert all(item in wanted for item, source in rows if source == "reserve")
    if not any(world.caps or ()) and len(rows) == len(places) and all(places):
        taken = [n for n, row in enumerate(rows) if row != places[n] and row[1] == "reserve"]
        assert len(taken) <= sum(count - len(ranks) for _, count, ranks in world.reserves)
        if taken:  # no ordinary item outlasts one before it, unless a reserve left its place empty
            stayed = [row for row in rows[taken[0] :] if row in places and row[0] not in wanted]
            is_short = any(len(own & {i for i, _ in rows}) < n for own, n, _ in world.reserves)
            assert is_short or not stayed


def assert_as_stated(world, rerank):
    found, lists = lists_of(world, rerank)
    sims = [formulas.similarities(attribute) for attribute in world.attributes]
    for user, items in enumerate(found):
        sources = [SOURCE_NAMES[min(source, RESERVED)] for source in lists.sources[user, 0]]
        rows = list(zip(items, sources, strict=False))
        places, is_exact = stated_list(world, rerank, user, sims)
        if is_exact:
            assert rows == [place for place in places if place]
        else:
            assert_only_last_places_given_up(world, rows, places)
        for item, source, score in zip(items, sources, lists.scores[user, 0], strict=False):
            assert source != "model" or score == world.candidates[user][item]
        if len(items) > 1:
            assert lists.ild(len(sims))[user, 0] == pytest.approx(formulas.ild(items, sims))

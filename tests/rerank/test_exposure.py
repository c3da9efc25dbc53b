import numpy as np
import pytest

from adaptdiv_spark.metrics.aggregate import gini_equity
from adaptdiv_spark.rerank.exposure import Exposure, depth_for, with_prices
from adaptdiv_spark.rerank.settings import Rerank, SettingArrays
from tests.world import World, random_attribute

ITEMS = 400


def click_world(users, exposure, clicking=0.1, scale=1):
    """Those who click want much the same items. The others are identical to each other."""
    random = np.random.default_rng(0)
    appeal = 1 / np.arange(1, ITEMS + 1)
    warm = random.random(users) < clicking
    histories = [{int(random.choice(ITEMS, p=appeal / appeal.sum())): 1} if w else {} for w in warm]
    candidates = [
        dict(enumerate(scale * appeal * random.lognormal(size=ITEMS))) if w else {} for w in warm
    ]
    attributes = [random_attribute(random, ITEMS, 12, 2)]
    return World(attributes, histories, candidates, depth=max(50, depth_for(exposure, 5)))


def shares_under(world, exposure, **keys):
    rerank = Rerank(count=5, **keys)
    reranker = world.reranker(rerank)
    settings = with_prices(
        reranker, list(reranker.first_pools()), SettingArrays.of([rerank]), [exposure]
    )
    lists = reranker.lists(settings)
    assert (lists.sizes == 5).all()
    return lists.exposure(ITEMS)[0] / len(world.histories)


@pytest.mark.parametrize("method", ["none", "mmr", "xquad"])
@pytest.mark.parametrize(("users", "cap"), [(3000, 0.05), (3000, 0.3), (3000, 0.02), (100, 0.05)])
def test_the_cap_holds_when_nine_users_in_ten_have_no_click(users, cap, method):
    exposure = Exposure(max_share=cap)
    world = click_world(users, exposure)
    assert shares_under(world, Exposure(), method=method).max() > 0.85
    assert 0.9 * cap <= shares_under(world, exposure, method=method).max() <= 1.1 * cap


def test_the_cap_holds_on_unscaled_scores():
    exposure = Exposure(max_share=0.1)
    world = click_world(500, exposure, clicking=1, scale=1000)
    assert shares_under(world, exposure, scaling="none").max() <= 0.11


def test_more_strength_spreads_exposure_further():
    world = click_world(500, Exposure(), clicking=0.7)
    equities = [gini_equity(shares_under(world, Exposure(strength=s))) for s in (0, 0.3, 1, 3)]
    assert (np.diff(equities) > 0).all()

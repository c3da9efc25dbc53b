"""Synthetic data for the demo, the guides, tests and benchmarks.

`Shop.log` has the published shape of PANDOR. Each user has two favourite topics. Half of what they
are shown is simply popular, the rest comes from those topics, and they click on their topics more
often. So there is taste for a model to find.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from adaptdiv_spark.arrays import Array

PANDOR_USERS = 1_918_968
PANDOR_ITEMS = 3_755
LONGEST_HISTORY = 2_389
PANDOR_CLICK_RATE = 225_579 / 18_094_817

_MONTH_START = 1_475_280_000
_MONTH_SECONDS = 30 * 86_400
_GUIDES_START = pd.Timestamp("2025-03-01")
_TOPICS = 60
_INTERESTS = 6
_BRANDS = 150
_KEYWORDS = 2_300
_CATEGORIES = np.array(
    ["Laptop", "Monitor", "Keyboard", "Mouse", "Headset", "Router", "Camera", "Phone", "Tablet"]
    + ["Printer", "Speaker", "Drive", "Processor", "Console", "Watch", "Charger", "Drone", "Case"]
    + ["Projector", "Microphone"]
)


def _zipf(size: int, exponent: float) -> Array:
    weights = 1 / np.arange(1, size + 1) ** exponent
    return weights / weights.sum()


@dataclass(frozen=True)
class Shop:
    """A catalogue, and the hidden topics and popularity from which logs are drawn."""

    catalogue: pa.Table
    topics: Array
    popularity: Array

    @classmethod
    def generate(cls, items: int = PANDOR_ITEMS, seed: int = 0) -> "Shop":
        """Offers with a category, a brand and up to five keywords, all tied to their topic."""
        random = np.random.default_rng(seed)
        topics = random.permutation(np.arange(items) % _TOPICS)
        category = _CATEGORIES[topics % len(_CATEGORIES)]
        brand = (topics * 7 + random.choice(_BRANDS, items, p=_zipf(_BRANDS, 1.3))) % _BRANDS
        words = random.choice(_KEYWORDS, (items, 5), p=_zipf(_KEYWORDS, 1.1))
        words = (words + topics[:, None] * 37) % _KEYWORDS
        lengths = random.integers(2, 6, items)
        catalogue = {
            "offerId": (10**10 + random.choice(9 * 10**10, items, replace=False)).astype(str),
            "title": [f"Brand{brand[i]} {category[i]} {i}" for i in range(items)],
            "category": category,
            "brand": [f"Brand{number}" for number in brand],
            "keywords": ["|".join(f"k{w}" for w in words[i, : lengths[i]]) for i in range(items)],
        }
        return cls(pa.table(catalogue), topics, _zipf(items, 1.0))

    def log(
        self, users: int, seed: int = 0, click_rate: float = PANDOR_CLICK_RATE, stretch: float = 1
    ) -> pa.Table:
        """One month of impressions in time order, in the layout of PANDOR's Ratings file.

        `stretch` multiplies the length of every history. Logs of different seeds share no users.
        """
        lengths = np.random.default_rng([seed, 1]).lognormal(1.385, 1.33, users) * stretch
        lengths = np.clip(np.round(lengths), 1, LONGEST_HISTORY * stretch).astype(np.int64)
        return self._impressions(lengths, seed, click_rate, np.random.default_rng([seed, 2]))

    def later_log(self, users: int, rows_each: int, seed: int = 0) -> pa.Table:
        """Fresh impressions for the first `users` users of `log(..., seed)`, to hold out."""
        random = np.random.default_rng([seed, 3])
        return self._impressions(np.full(users, rows_each), seed, PANDOR_CLICK_RATE, random)

    def browsing_log(self, users: int, seed: int = 0) -> pa.Table:
        """Users who click on several topics, and on one most of all. The columns are as in `log`.

        A model's best items for such a user nearly all come from that one topic.
        """
        random = np.random.default_rng([seed, 4])
        lengths = np.clip(random.lognormal(3.3, 0.4, users), 8, 150).astype(np.int64)
        user = random.permutation(np.repeat(np.arange(users), lengths))
        rows, size = len(user), len(self.topics) // _TOPICS
        interests = random.choice(_TOPICS, (users, _INTERESTS), p=_zipf(_TOPICS, 0.8))
        aside = random.random(rows) < random.uniform(0.45, 0.6, users)[user]
        topic = interests[user, aside * random.integers(1, _INTERESTS, rows)]
        by_topic = np.argsort(self.topics, kind="stable")
        firsts = np.searchsorted(self.topics[by_topic], topic)
        item = by_topic[firsts + random.choice(size, rows, p=_zipf(size, 1.0))]
        return pa.table(
            {
                "utcDate": np.sort(_MONTH_START + random.integers(0, _MONTH_SECONDS, rows)),
                "userId": pa.array([f"user{number}" for number in range(users)]).take(user),
                "offerViewId": np.arange(rows),
                "offerId": self.catalogue["offerId"].take(item),
                "wasClicked": random.random(rows) < 0.6,
            }
        )

    def _impressions(
        self, lengths: Array, seed: int, click_rate: float, random: np.random.Generator
    ) -> pa.Table:
        # One draw a user gives both the id and the tastes, whatever the number of users.
        identity = np.random.default_rng([seed, 0]).integers(0, 2**63, (len(lengths), 2))
        ids = np.frombuffer(identity.tobytes().hex().encode(), "S32")
        tastes = identity % _TOPICS

        user = random.permutation(np.repeat(np.arange(len(lengths)), lengths))
        rows = len(user)
        item = random.choice(len(self.topics), rows, p=self.popularity)
        wanted = tastes[user, (random.random(rows) < 0.3).astype(int)]
        wanted[random.random(rows) < 0.5] = -1
        for topic in np.unique(self.topics):
            members, shown = np.flatnonzero(self.topics == topic), np.flatnonzero(wanted == topic)
            shares = self.popularity[members] / self.popularity[members].sum()
            item[shown] = random.choice(members, len(shown), p=shares)

        appeal = np.where((tastes[user] == self.topics[item, None]).any(axis=1), 4.0, 1.0)
        return pa.table(
            {
                "utcDate": np.sort(_MONTH_START + random.integers(0, _MONTH_SECONDS, rows)),
                "userId": pa.array(ids).cast(pa.string()).take(user),
                "offerViewId": np.arange(rows),
                "offerId": self.catalogue["offerId"].take(item),
                "wasClicked": random.random(rows) < click_rate * appeal / appeal.mean(),
            }
        )


def browsing_tables(users: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A month's clicks and the offers. Titles are like `Laptop 54, Brand3`, so that a repetitive
    list is seen at once."""
    shop = Shop.generate(items=1_200)
    offers = shop.catalogue.to_pandas()
    offers["title"] = offers["title"].str.replace(r"^(\w+) (.+)", r"\2, \1", regex=True)
    return shop.browsing_log(users).to_pandas(), offers


def shop_example() -> dict[str, pd.DataFrame]:
    """The orders of March 2025, with repeat purchases, and products that come in two colours."""
    random, (log, offers) = np.random.default_rng(0), browsing_tables(users=1_500)
    products = offers[["title", "category", "brand"]].assign(
        parent_sku=[f"P{number:04}" for number in offers.index],
        price=random.lognormal(3.5, 0.6, len(offers)).round() - 0.01,
    )
    products = products.merge(pd.DataFrame({"colour": ["black", "white"]}), how="cross")
    products.insert(0, "sku", products["parent_sku"] + "-" + products["colour"])
    products["stock"] = random.poisson(1.5, len(products))
    products["url"] = "https://shop.example/" + products["parent_sku"]
    log = log[log["wasClicked"]]
    bought = 2 * pd.Index(offers["offerId"]).get_indexer(log["offerId"])
    bought = products.iloc[bought + random.integers(0, 2, len(log))]
    orders = {
        "time": _GUIDES_START + pd.to_timedelta(log["utcDate"].to_numpy() - _MONTH_START, "s"),
        "customer": log["userId"].to_numpy(),
        "sku": bought["sku"].to_numpy(),
        "quantity": random.geometric(0.7, len(log)),
        "unit_price": bought["price"].to_numpy(),
    }
    return {"orders": pd.DataFrame(orders), "products": products}


def news_example() -> dict[str, pd.DataFrame]:
    """Two weeks of articles that are read for about a day. Readers lean towards one section, and
    towards the articles of their own edition."""
    random, articles, clicks = np.random.default_rng(0), 700, 40_000
    sections = np.array(["Politics", "Sport", "Business", "Culture", "Science", "Travel"])
    editions = np.array(["north", "south"])
    section, edition = random.integers(6, size=articles), random.integers(2, size=articles)
    published = np.sort(random.uniform(0, 14, articles))
    read = random.choice(articles, clicks, p=random.permutation(_zipf(articles, 0.7)))
    days = published[read] + random.exponential(1, clicks)
    # A reader's number tells their edition and their favourite section.
    favourite = np.where(
        random.random(clicks) < 0.6, section[read], random.integers(6, size=clicks)
    )
    at_home = random.random(clicks) < 0.85
    reader = 12 * random.choice(200, clicks, p=_zipf(200, 0.6)) + 2 * favourite
    reader += np.where(at_home, edition[read], 1 - edition[read])
    times = (_GUIDES_START + pd.to_timedelta(days, "D")).round("s")
    log = pd.DataFrame({"time": times, "reader": reader, "article": read})
    titles = [f"{name} story {number}" for number, name in enumerate(sections[section])]
    return {
        "clicks": log[days < 14].sort_values("time").drop_duplicates(["reader", "article"]),
        "articles": pd.DataFrame(
            {"article": range(articles), "title": titles, "section": sections[section]}
        ),
        "readers": pd.DataFrame({"reader": range(2_600), "edition": np.tile(editions, 1_300)}),
    }


def scores_example() -> dict[str, pd.DataFrame]:
    """A ranker's 60 best items for each user, with probabilities by which the next clicks fall."""
    random, (log, offers) = np.random.default_rng(0), browsing_tables(users=3_000)
    names = {"userId": "user", "offerId": "item"}
    history = log[log["wasClicked"]].rename(columns=names)[["user", "item"]].drop_duplicates()
    items = offers.rename(columns=names)[["item", "title", "category", "brand"]]
    tastes = history.merge(items).groupby("user")["category"].value_counts(normalize=True)
    scores = tastes.reset_index().merge(items).merge(history, how="left", indicator=True)
    scores = scores[scores["_merge"] == "left_only"]
    scores = scores.assign(p=(scores["proportion"] * random.beta(1, 8, len(scores))).round(5))
    scores = scores.sort_values(["user", "p"]).groupby("user").tail(60)[["user", "item", "p"]]
    following = scores[random.random(len(scores)) < scores["p"]][["user", "item"]]
    return {"history": history, "items": items, "scores": scores, "next": following}


EXAMPLES = {"shop": shop_example, "news": news_example, "scores": scores_example}
"""The tables of each guide, by the names of their files."""

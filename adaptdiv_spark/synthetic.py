"""A synthetic click log with the published shape of PANDOR, for the demo, tests and benchmarks.

Each user has two favourite topics. Half of what they are shown is simply popular, the rest comes
from those topics, and they click on their topics more often. So there is taste for a model to find.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from adaptdiv_spark.arrays import Array

PANDOR_USERS = 1_918_968
PANDOR_ITEMS = 3_755
LONGEST_HISTORY = 2_389
PANDOR_CLICK_RATE = 225_579 / 18_094_817

_MONTH_START = 1_475_280_000
_MONTH_SECONDS = 30 * 86_400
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

"""Item2Vec (Barkan and Koenigstein 2016): skip-gram, with users as sentences and items as words."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from pydantic import Field

from adaptdiv_spark.arrays import Array, places_of
from adaptdiv_spark.extras import require_extra
from adaptdiv_spark.section import Section
from adaptdiv_spark.users.rows import Rows

_LONGEST_SENTENCE = 10_000
"""gensim ignores the words past this place, so longer sequences are cut into pieces."""


class Item2Vec(Section):
    """Item vectors learnt from the order in which users met items."""

    dimensions: int = Field(20, ge=2, le=512)
    """The length of each vector."""
    window: int = Field(3, ge=1)
    """How many items before and after an item count as its context."""
    epochs: int = Field(5, ge=1)
    """Passes over the sequences."""
    max_rows: int = Field(2_000_000, ge=1)
    """A longer log is sampled by user down to about this many rows: one core does the learning."""

    def check(self) -> None:
        """Raise an `InputError` if gensim is missing."""
        require_extra("item2vec", ["gensim"], "Item2Vec")

    def fit(self, sequences: Rows, items: int, seed: int) -> Array:
        """(items, dimensions) float32 unit vectors, 0 for an item that no sequence holds.

        Each user's rows are in time order.
        """
        from gensim.models import Word2Vec

        vectors = np.zeros((items, self.dimensions), np.float32)
        if not len(sequences.items):
            return vectors
        model = Word2Vec(
            _Sentences(sequences),
            vector_size=self.dimensions,
            window=self.window,
            epochs=self.epochs,
            sg=1,
            min_count=1,
            seed=seed % 2**32,
            workers=1,  # more threads would race, and no two runs would agree
        )
        vectors[model.wv.index_to_key] = model.wv.get_normed_vectors()
        return vectors


@dataclass(frozen=True)
class _Sentences:
    """The sequences as gensim reads them: lists of words, once for each pass."""

    sequences: Rows

    def __iter__(self) -> Iterator[list[int]]:
        words = self.sequences.items
        firsts = np.flatnonzero(places_of(self.sequences.starts) % _LONGEST_SENTENCE == 0).tolist()
        for first, last in zip(firsts, [*firsts[1:], len(words)], strict=True):
            yield words[first:last].tolist()

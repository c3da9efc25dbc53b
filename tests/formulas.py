"""The formulas as the papers state them: plain, slow, and sharing no code with the product.

An attribute is a list with one set of values an item. A profile is a list of items.
"""

import math
from collections import Counter
from statistics import mean, median

import numpy as np


def jaccard(a, b):
    return len(a & b) / len(a | b)


def similarities(attribute):
    having = [values for values in attribute if values]
    fallback = mean(jaccard(a, b) for a in having for b in having) if having else 0
    return [[jaccard(a, b) if a and b else fallback for b in attribute] for a in attribute]


def shares(attribute, profile):
    counts = Counter(value for item in profile for value in attribute[item])
    return {value: count / counts.total() for value, count in counts.items()}


def entropy(attribute, profile):
    return round(-sum(p * math.log2(p) for p in shares(attribute, profile).values()), 6)


def user_weights(attribute, profiles, rerank):
    """Each user's ω on one attribute."""
    if rerank.adaptation == "none":
        return [1.0] * len(profiles)
    points = [(entropy(attribute, profile), len(profile)) for profile in profiles]
    classed = [point for point in points if point[1] >= rerank.min_profile]

    def place(point, axis):
        all_, own = [other[axis] for other in classed], point[axis]
        if rerank.fuzzy_scale == "rank":
            return (sum(x < own for x in all_) + sum(x == own for x in all_) / 2) / len(all_)
        return (own - min(all_)) / (max(all_) - min(all_)) if max(all_) > min(all_) else 0.5

    def weight(point):
        if point[1] < rerank.min_profile:
            return mean(rerank.quadrant_weights)
        if rerank.adaptation == "quadrant":
            high, long = (point[axis] >= median(p[axis] for p in classed) for axis in (0, 1))
            return rerank.quadrant_weights[high + 2 * long]
        x, y = place(point, 0), place(point, 1)
        corners = zip(rerank.quadrant_weights, [(0, 0), (1, 0), (0, 1), (1, 1)], strict=True)
        return sum(w * math.exp(-((x - a) ** 2 + (y - b) ** 2) / 0.3606) for w, (a, b) in corners)

    return [weight(point) for point in points]


def variety(item, picks, rerank, attributes, sims, weights, interests):
    """The diversity term. `weights` include each attribute's importance, whose mean is 1."""
    largest = 1 if rerank.adaptation == "none" else max(rerank.quadrant_weights)

    def sim(i, j):
        return sum(w * s[i][j] for w, s in zip(weights, sims, strict=True)) / largest / len(sims)

    def each_attribute(term):
        triples = zip(weights, attributes, interests, strict=True)
        return sum(weight * term(attribute, interest) for weight, attribute, interest in triples)

    def uncovered(attribute, value):
        has = [value in attribute[pick] for pick in picks]
        if rerank.redundancy == "product":
            return math.prod(1 - x for x in has)
        return 1 - sum(has) / len(has) if has else 1

    def divergence(attribute, interest, items):
        def q(f):
            return sum(1 / len(attribute[i]) for i in items if f in attribute[i]) / (len(picks) + 1)

        return sum(p * math.log(p / (0.99 * q(f) + 0.01 * p)) for f, p in interest.items())

    def volume(items):
        matrix = [[1 if i == j else sim(i, j) for j in items] for i in items]
        return np.linalg.det(matrix)

    if rerank.method == "xquad":
        return each_attribute(lambda a, p: sum(p.get(f, 0) * uncovered(a, f) for f in a[item]))
    if rerank.method == "calibrated":
        return each_attribute(
            lambda a, p: divergence(a, p, picks) - divergence(a, p, [*picks, item])
        )
    if rerank.method == "none" or not picks:
        return 0
    if rerank.method == "dpp":
        return math.log(max(volume([*picks, item]) / volume(picks), 1e-9))
    if rerank.redundancy == "max":
        return 1 - max(sim(item, pick) for pick in picks)
    return sum(1 - sim(item, pick) for pick in picks) / len(picks)


def greedy(places, wanted, offers, depth, gain_of, allowed, fits):
    """Fill the `wanted` places of a list, in which None is an empty one, with (item, source).

    An offer is (scores by item, whether they are scaled, source). The first that has any scores
    gives a pool of its best allowed items. Then each offer gives pools of the best that still fit.
    """

    def held(end=None):
        return [place[0] for place in places[:end] if place]

    def pick_from(scores, scaled, source, among):
        pool = sorted(filter(among, scores), key=lambda i: (-scores[i], i))[:depth]
        low, high = (scores[pool[-1]], scores[pool[0]]) if pool else (0, 0)
        relevance = {i: (scores[i] - low) / (high - low) if high > low else 1 for i in pool}
        relevance = relevance if scaled else scores
        for place in wanted:
            if not places[place] and (left := [i for i in pool if can_take(i)]):
                gains = [gain_of(i, relevance[i], held(place)) for i in left]
                best = next(i for i, g in zip(left, gains, strict=True) if g > max(gains) - 1e-11)
                places[place] = (best, source)
        return pool

    def can_take(item):
        return item in allowed and item not in held() and fits([*held(), item])

    offers = [offer for offer in offers if offer[0] is not None]
    pick_from(*offers[0], allowed.__contains__)
    for offer in offers:
        while not all(places[place] for place in wanted) and pick_from(*offer, can_take):
            pass


def with_reserves(length, reserves, fill):
    """Each place's (item, source) or None, and whether that is the only list that the rule allows.

    `fill(places, wanted, reserve)` is `greedy` on the right offers. A reserve is (items, count,
    ranks). Ranks are filled first, the smallest reserve before the others. A list that then has
    enough items of each reserve is left alone. Otherwise its last other items make way. Where
    several reserves without ranks compete for those places, this gives the list before they do.
    """
    places, everywhere = [None] * length, range(length)
    reserves = sorted((one for one in reserves if one[0]), key=lambda reserve: len(reserve[0]))
    for reserve in reserves:
        fill(places, sorted(rank - 1 for rank in reserve[2]), reserve)
    fill(places, everywhere, None)

    def missing(reserve):
        return reserve[1] - sum(place[0] in reserve[0] for place in places if place)

    unranked = [reserve for reserve in reserves if reserve[1] > len(reserve[2])]
    is_met = all(missing(reserve) <= 0 for reserve in unranked)
    if is_met or len(unranked) > 1:
        return places, is_met
    [reserve] = unranked

    def others():
        needed = [place and (place[1] == "reserve" or place[0] in reserve[0]) for place in places]
        return [n for n in everywhere if not needed[n]]

    last = others()[-missing(reserve) :]
    places[:] = [None if n in last else places[n] for n in everywhere]
    fill(places, last, reserve)
    if missing(reserve):  # the other items may have used up a cap, so they are picked afterwards
        places[:] = [None if n in others() else places[n] for n in everywhere]
        fill(places, others()[-missing(reserve) :], reserve)
        fill(places, everywhere, None)
    return places, True


def ild(items, sims):
    return mean(1 - s[i][j] for s in sims for i in items for j in items if i != j)


def als_factors(others, weights, regularization, alpha):
    """One user's factors from all item factors and their summed weights by item, or the reverse."""
    positive = [i for i, r in weights.items() if r > 0]
    if not positive:
        return np.zeros(others.shape[1])
    left = others.T @ others + regularization * len(positive) * np.eye(others.shape[1])
    left += sum(alpha * abs(r) * np.outer(others[i], others[i]) for i, r in weights.items())
    return np.linalg.solve(left, sum((1 + alpha * weights[i]) * others[i] for i in positive))

"""RecNet's loss and its descent. This module imports jax, so only `RecNet.fit` imports it."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from adaptdiv_spark import hashing
from adaptdiv_spark.arrays import Array
from adaptdiv_spark.models.feedback import noise_of

EPSILON = 1e-3
"""Added to a vector's absolute values before they become shares, so that logarithms are finite."""
LISTS_A_STEP = 16
"""The diversity term is estimated on this many users of a batch: each needs all items scored."""
_CORNER = 0.1


@jax.custom_jvp
def _relu(inputs: jax.Array) -> jax.Array:
    """Its slope is rounded at 0: a sharp corner magnifies any change in the log."""
    return jnp.maximum(inputs, 0)


_relu.defjvps(lambda change, _, inputs: change * jax.nn.sigmoid(inputs / _CORNER))


class Network(NamedTuple):
    """The arrays of `RecNetModel`."""

    user_vectors: jax.Array
    item_vectors: jax.Array
    hidden: jax.Array
    biases: jax.Array
    output: jax.Array

    def score(self, products: jax.Array) -> jax.Array:
        """g, from U_u ⊙ V_i along the last axis."""
        return _relu(products @ self.hidden.T + self.biases) @ self.output


class LossSettings(NamedTuple):
    regularization: float
    beta: float
    list_length: int


def start(user_keys: Array, item_keys: Array, factors: int, units: int, seed: int) -> Network:
    """A random network."""
    random = np.random.default_rng(seed)

    def normal(spread: float, *shape: int) -> jax.Array:
        return jnp.asarray(random.normal(0, spread, shape), jnp.float32)

    sides = (hashing.mix(user_keys, seed + 1), item_keys)
    users, items = (jnp.asarray(noise_of(keys, factors) / 10) for keys in sides)
    hidden, output = normal(factors**-0.5, units, factors), normal(units**-0.5, units)
    return Network(users, items, hidden, jnp.zeros(units, jnp.float32), output)


def divergence(vectors: jax.Array) -> jax.Array:
    """The mean of KL(i ‖ j) over ordered pairs in a list, and over lists: (lists, k, factors)."""
    shares = jnp.abs(vectors) + EPSILON
    shares /= shares.sum(axis=-1, keepdims=True)
    logs, length = jnp.log(shares), vectors.shape[1]
    over_pairs = length * (shares * logs).sum(axis=1) - shares.sum(axis=1) * logs.sum(axis=1)
    return over_pairs.sum(axis=-1).mean() / (length * (length - 1))


def loss(network: Network, pairs: jax.Array, objective: LossSettings) -> jax.Array:
    """`pairs` is (batch, 3): a user, an item, and an item that should rank below it; or -1."""
    users = network.user_vectors[pairs[:, 0]]
    better, worse = network.item_vectors[pairs[:, 1]], network.item_vectors[pairs[:, 2]]
    ranking = jax.nn.softplus(network.score(users * worse) - network.score(users * better))
    embedding = jax.nn.softplus((users * (worse - better)).sum(axis=1))
    sizes = (users**2 + better**2 + worse**2).sum(axis=1)
    present = pairs[:, 0] >= 0
    each = ranking + embedding + objective.regularization * sizes
    total = (each * present).sum() / jnp.maximum(present.sum(), 1)
    if objective.beta:
        scores = network.score(users[:LISTS_A_STEP, None] * network.item_vectors)
        _, lists = jax.lax.top_k(scores, objective.list_length)
        total += objective.beta * divergence(network.item_vectors[lists])
    return total


def first_moments(network: Network) -> Any:
    """Adam's state before the first step."""
    return optax.scale_by_adam().init(network)


@partial(jax.jit, static_argnames="objective")
def run_epoch(
    network: Network, moments: Any, batches: Array, objective: LossSettings, learning_rate: float
) -> tuple[Network, Any]:
    """One step of Adam for each of the (steps, batch, 3) batches."""

    def step(state: tuple[Network, Any], pairs: jax.Array) -> tuple[tuple[Network, Any], None]:
        network, moments = state
        gradient = jax.grad(loss)(network, pairs, objective)
        uphill, moments = optax.scale_by_adam().update(gradient, moments)
        network = jax.tree.map(lambda old, up: old - learning_rate * up, network, uphill)
        return (network, moments), None

    return jax.lax.scan(step, (network, moments), jnp.asarray(batches))[0]

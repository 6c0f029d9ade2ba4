"""A vector for each entity of a set. All rows share their weights, and the cost is linear in rows and links."""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute.keys import branch, split
from bellmax.data.naming import stored_as
from bellmax.networks.config import Network
from bellmax.networks.layers import Dense, with_random_bias

IN_BOUNDS = "promise_in_bounds"
DECAY_RATES = np.array([1 / 2, 1 / 4, 1 / 8, 1 / 32], np.float32)
"""The rates at which the features of a row's position decay with its distance from each end."""


class Entities(NamedTuple):
    vectors: Float[Array, "... rows width"]
    present: Bool[Array, "... rows"]


class Features(NamedTuple):
    """A trunk's summary of the history so far."""

    pooled: Float[Array, "... size"]
    entities: dict[str, Entities]
    """The entities of each set in the observation, by the set's path."""

    @property
    def present(self) -> dict[str, Bool[Array, "... rows"]]:
        return {path: each.present for path, each in self.entities.items()}

    @property
    def rows(self) -> dict[str, int]:
        return {path: each.present.shape[-1] for path, each in self.entities.items()}


class Links(NamedTuple):
    ends: Int[Array, "N links 2"]
    features: Float[Array, "N links features"]
    present: Bool[Array, "N links"]


class SetForm(NamedTuple):
    """What a mixer needs to know of one set."""

    row: int
    """The width of an encoded row."""
    link: int | None
    """The width of a link's features, if the set has links."""
    limit: int
    """The most rows that the set had in training. A larger count saturates, as any other input does."""
    is_ordered: bool


@stored_as("sender", "link")
class Messages(eqx.Module):
    """Message passing. Half of an entity's incoming features travel along its links, and half against them."""

    sender: Dense
    link: Dense

    def __init__(self, width: int, features: int, key: PRNGKeyArray) -> None:
        even = width + width % 2
        self.sender = Dense(width, even, branch(key, 0), gain=1.0)
        self.link = Dense(features + 1, even, branch(key, 1), gain=0.5)

    def __call__(self, vectors: Float[Array, "N rows width"], links: Links) -> Float[Array, "N rows width"]:
        """Sums the messages, divided by the root of their count so a hub neither dominates nor looks like a leaf."""
        count, rows, width = vectors.shape
        half = (width + 1) // 2
        # The whole batch is one graph, with a slot for each row and direction. A batched scatter is three times slower.
        example = jax.lax.broadcasted_iota(int, (count, 1, 1), 0)  # jax2onnx has no arange of a free size.
        ends = jnp.where(links.present[..., None], links.ends, 0) + rows * example
        source = (2 * ends + jnp.arange(2)).ravel()
        target = (2 * ends[..., ::-1] + jnp.arange(2)).ravel()
        used = links.present[..., None].astype(jnp.float32)
        along = self.link(jnp.concatenate([links.features, used], -1)).reshape(-1, half)
        used = jnp.concatenate([used, used], -1).reshape(-1, 1)

        def received(sent: Array) -> Array:
            return jnp.zeros((2 * count * rows, sent.shape[1])).at[target].add(sent, mode=IN_BOUNDS)

        sent = self.sender(vectors).reshape(-1, half).at[source].get(mode=IN_BOUNDS)
        incoming = received(jax.nn.relu(sent + along) * used) * jax.lax.rsqrt(jnp.maximum(received(used), 1.0))
        return incoming.reshape(count, rows, 2 * half)[..., :width]


@stored_as("own", "summary", "messages")
class MessagePass(eqx.Module):
    """Updates each entity from a summary of the whole observation, and from its neighbours' messages."""

    own: Dense
    summary: Dense
    messages: Messages | None

    def __init__(self, width: int, summary: int, link: int | None, key: PRNGKeyArray) -> None:
        keys = split(key, 3)
        self.own = Dense(width, width, keys[0], gain=1.0)
        self.summary = Dense(summary, width, keys[1], gain=0.5)
        self.messages = None if link is None else Messages(width, link, keys[2])

    def __call__(self, entities: Entities, summary: Float[Array, "N summary"], links: Links | None) -> Entities:
        incoming = self.own(entities.vectors) + self.summary(summary)[:, None]
        if self.messages is not None and links is not None:
            incoming += self.messages(entities.vectors, links)
        return entities._replace(vectors=entities.vectors + jax.nn.relu(incoming) * entities.present[..., None])


@stored_as("entries", "rounds")
class Mixer(eqx.Module):
    """Deep Sets (Zaheer et al. 2017), with messages along links (Gilmer et al. 2017)."""

    size: int = eqx.field(static=True)
    forms: tuple[tuple[str, SetForm], ...] = eqx.field(static=True)
    entries: dict[str, Dense]
    rounds: list[dict[str, MessagePass]]

    def __init__(self, network: Network, context: int, sets: Mapping[str, SetForm], key: PRNGKeyArray) -> None:
        width = network.set_width
        self.size = context + sum((4 if form.is_ordered else 2) * width + 1 for form in sets.values())
        self.forms = tuple(sorted(sets.items()))
        self.entries = {}
        self.rounds = [{} for _ in range(network.set_rounds)]
        for (path, form), own in zip(sets.items(), split(key, len(sets)), strict=True):
            *keys, weight_key, bias_key = split(own, network.set_rounds + 2)
            inputs = 3 * form.row + 2 * (len(DECAY_RATES) + 1) if form.is_ordered else form.row
            self.entries[path] = with_random_bias(Dense(inputs, width, weight_key), bias_key)
            for layer, layer_key in zip(self.rounds, keys, strict=True):
                layer[path] = MessagePass(width, self.size, form.link, layer_key)

    def __call__(
        self, context: Float[Array, "N context"], rows: Mapping[str, Entities], links: Mapping[str, Links]
    ) -> Features:
        rows = {path: _in_order(rows[path]) if form.is_ordered else rows[path] for path, form in self.forms}
        entities = {
            path: each._replace(vectors=jax.nn.relu(self.entries[path](each.vectors)) * each.present[..., None])
            for path, each in rows.items()
        }
        for layer in self.rounds:
            summary = self._summary(context, entities)
            entities = {path: layer[path](each, summary, links.get(path)) for path, each in entities.items()}
        return Features(self._summary(context, entities), entities)

    def _summary(self, context: Array, entities: Mapping[str, Entities]) -> Array:
        """Vectors are never negative, and those of absent rows are 0, so padding changes neither sum nor maximum."""
        parts = [context]
        for path, form in self.forms:
            vectors, present = entities[path]
            count = present.astype(jnp.float32).sum(-1, keepdims=True)
            size = jnp.log1p(jnp.minimum(count, np.float32(form.limit)))
            parts += [vectors.sum(1) / jnp.maximum(count, 1.0), vectors.max(1), size]
            if form.is_ordered:  # The first row and the last.
                parts += [(vectors * (distance == 0)).sum(1) for distance in _distances_to_the_ends(present)]
        return jnp.concatenate(parts, -1)


def _in_order(entities: Entities) -> Entities:
    """Appends to each row its two neighbours in the sequence, and features of its distance from both ends."""
    batch_size, rows, width = entities.vectors.shape
    flat = (entities.vectors * entities.present[..., None]).reshape(-1, width)
    # A gather, since jax2onnx can neither pad nor join an axis of a free size.
    example, row = (jax.lax.broadcasted_iota(int, (batch_size, rows), axis) for axis in (0, 1))
    parts = [entities.vectors]
    for offset, distance in zip((-1, 1), _distances_to_the_ends(entities.present), strict=True):
        is_end = distance <= 0
        index = rows * example + jnp.where(is_end[..., 0], row, row + offset)
        neighbour = flat.at[index.ravel()].get(mode=IN_BOUNDS).reshape(batch_size, rows, width)
        parts += [jnp.where(is_end, 0.0, neighbour), is_end.astype(jnp.float32), jnp.exp(-distance * DECAY_RATES)]
    return entities._replace(vectors=jnp.concatenate(parts, -1))


def _distances_to_the_ends(present: Bool[Array, "N rows"]) -> tuple[Float[Array, "N rows 1"], ...]:
    """Returns how many rows in use lie before each row, and how many after it."""
    flags = present.astype(jnp.float32)[..., None]
    so_far = flags.cumsum(1)
    return so_far - flags, flags.sum(1, keepdims=True) - so_far

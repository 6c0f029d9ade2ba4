"""Vectors for the things of sets. No weight belongs to a row, and the cost is linear in rows and links."""

from collections.abc import Mapping
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from bellmax.compute.keys import branch, split
from bellmax.data.naming import stored_as
from bellmax.networks.config import Network
from bellmax.networks.layers import Dense, with_random_bias


class Things(NamedTuple):
    vectors: Float[Array, "... rows width"]
    present: Bool[Array, "... rows"]


class Features(NamedTuple):
    """What a trunk makes of the history so far."""

    pooled: Float[Array, "... size"]
    things: dict[str, Things]
    """For each set in the observation, by its path."""

    @property
    def present(self) -> dict[str, Bool[Array, "... rows"]]:
        return {path: each.present for path, each in self.things.items()}

    @property
    def rows(self) -> dict[str, int]:
        return {path: each.present.shape[-1] for path, each in self.things.items()}


class Links(NamedTuple):
    ends: Int[Array, "N links 2"]
    features: Float[Array, "N links features"]
    present: Bool[Array, "N links"]


class Widths(NamedTuple):
    """Of a set's encoded rows, and of its links' features if it has links."""

    row: int
    link: int | None


@stored_as("sender", "link")
class Messages(eqx.Module):
    """Along the links in one direction."""

    sender: Dense
    link: Dense

    def __init__(self, width: int, features: int, key: PRNGKeyArray) -> None:
        self.sender = Dense(width, width, branch(key, 0), gain=1.0)
        self.link = Dense(features + 1, width, branch(key, 1), gain=0.5)

    def __call__(self, vectors: Float[Array, "N rows width"], links: Links, start: int) -> Array:
        """Their sum, over the root of their number, so that a hub neither drowns nor looks like a leaf."""
        source, target = (jnp.where(links.present, links.ends[..., end], 0) for end in (start, 1 - start))
        sent = jax.vmap(lambda rows, index: rows[index])(self.sender(vectors), source)
        used = links.present[..., None].astype(jnp.float32)
        sent = jax.nn.relu(sent + self.link(jnp.concatenate([links.features, used], -1)))
        counted = jnp.concatenate([sent * used, used], -1)
        sums = jax.vmap(lambda each, index: jax.ops.segment_sum(each, index, vectors.shape[1]))(counted, target)
        return sums[..., :-1] * jax.lax.rsqrt(jnp.maximum(sums[..., -1:], 1))


@stored_as("own", "summary", "messages")
class Round(eqx.Module):
    """Each thing hears of the whole observation, and of its neighbours."""

    own: Dense
    summary: Dense
    messages: list[Messages]
    """Along links and against them."""

    def __init__(self, width: int, summary: int, link: int | None, key: PRNGKeyArray) -> None:
        keys = split(key, 4)
        self.own = Dense(width, width, keys[0], gain=1.0)
        self.summary = Dense(summary, width, keys[1], gain=0.5)
        self.messages = [] if link is None else [Messages(width, link, own) for own in keys[2:]]

    def __call__(self, things: Things, summary: Float[Array, "N summary"], links: Links | None) -> Things:
        heard = self.own(things.vectors) + self.summary(summary)[:, None]
        for start, messages in enumerate(self.messages):
            assert links is not None
            heard += messages(things.vectors, links, start)
        return things._replace(vectors=things.vectors + jax.nn.relu(heard) * things.present[..., None])


@stored_as("entries", "rounds")
class Mixer(eqx.Module):
    """Deep Sets (Zaheer et al. 2017), with messages along links (Gilmer et al. 2017)."""

    size: int = eqx.field(static=True)
    entries: dict[str, Dense]
    rounds: list[dict[str, Round]]

    def __init__(self, network: Network, context: int, sets: Mapping[str, Widths], key: PRNGKeyArray) -> None:
        width = network.set_width
        self.size = context + len(sets) * (2 * width + 1)
        self.entries = {}
        self.rounds = [{} for _ in range(network.set_rounds)]
        for (path, widths), own in zip(sets.items(), split(key, len(sets)), strict=True):
            *keys, weight_key, bias_key = split(own, network.set_rounds + 2)
            self.entries[path] = with_random_bias(Dense(widths.row, width, weight_key), bias_key)
            for layer, layer_key in zip(self.rounds, keys, strict=True):
                layer[path] = Round(width, self.size, widths.link, layer_key)

    def __call__(
        self, context: Float[Array, "N context"], rows: Mapping[str, Things], links: Mapping[str, Links]
    ) -> Features:
        things = {
            path: each._replace(vectors=jax.nn.relu(self.entries[path](each.vectors)) * each.present[..., None])
            for path, each in rows.items()
        }
        for layer in self.rounds:
            summary = _summary(context, things)
            things = {path: layer[path](each, summary, links.get(path)) for path, each in things.items()}
        return Features(_summary(context, things), things)


def _summary(context: Array, things: Mapping[str, Things]) -> Array:
    """Vectors are never negative, and those of absent rows are 0, so padding changes neither sum nor maximum."""
    parts = [context]
    for _, (vectors, present) in sorted(things.items()):
        count = present.astype(jnp.float32).sum(-1, keepdims=True)
        parts += [vectors.sum(1) / jnp.maximum(count, 1), vectors.max(1), jnp.log1p(count)]
    return jnp.concatenate(parts, -1)

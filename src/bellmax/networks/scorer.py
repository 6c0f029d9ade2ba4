"""Scores for options that are rows of a set, or that depend on earlier picks."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from bellmax.compute.keys import split
from bellmax.data.naming import stored_as
from bellmax.data.options import Options, Part
from bellmax.maths.chains import Scores
from bellmax.networks.config import Network
from bellmax.networks.entities import Features
from bellmax.networks.layers import Dense, orthogonal

PAIR_WIDTH = 16


@stored_as("embedding", "row", "context", "score", "query", "key", "mix")
class PartScorer(eqx.Module):
    """Scores each option of one array of the action with one layer. An option that is not a row has an embedding."""

    embedding: Float[Array, "options width"] | None
    row: Dense
    context: Dense
    score: Dense | None
    query: Dense | None
    key: Dense | None
    mix: Float[Array, "pair outputs"] | None
    layer_norm: bool = eqx.field(static=True)

    def __init__(
        self, network: Network, options: Options, number: int, inputs: int, outputs: int, gain: float, key: PRNGKeyArray
    ) -> None:
        part, width, keys = options.parts[number], network.set_width, split(key, 7)
        self.embedding = None if part.among else jax.random.normal(keys[0], (options.size(part), width))
        self.row = Dense(width, width, keys[1], gain=1.0)
        self.context = Dense(inputs, width, keys[2], gain=0.5)
        self.score = Dense(width, len(part.picks) * outputs, keys[3], gain) if part.among else None
        self.query = Dense(width, PAIR_WIDTH, keys[4], gain=1.0) if _is_seen(options, number) else None
        self.key = Dense(width, PAIR_WIDTH, keys[5], gain=1.0) if part.is_dependent else None
        self.mix = orthogonal(keys[6], PAIR_WIDTH, outputs, gain) if part.is_dependent else None
        self.layer_norm = bool(network.layer_norm)

    def hidden(self, features: Features, part: Part) -> Float[Array, "... options width"]:
        rows = features.entities[part.among or ""].vectors if self.embedding is None else self.embedding
        hidden = self.row(rows) + self.context(features.pooled)[..., None, :]
        return jax.nn.relu(jax.nn.standardize(hidden) if self.layer_norm else hidden)


Scorers = dict[str, PartScorer]
"""The scorer of each array of the action that needs one, by its path."""


def scorers_for(
    network: Network, options: Options, inputs: int, outputs: int, gain: float, key: PRNGKeyArray
) -> Scorers:
    return {
        part.path: PartScorer(network, options, number, inputs, outputs, gain, own)
        for number, (part, own) in enumerate(zip(options.parts, split(key, len(options.parts)), strict=True))
        if part.among or part.is_dependent or _is_seen(options, number)
    }


def _is_seen(options: Options, number: int) -> bool:
    return options.parts[number].distinct or any(part.after == number for part in options.parts)


def scored(scorers: Scorers, options: Options, features: Features, own: Float[Array, "... outputs own"]) -> Scores:
    """Returns the scores of all options. `own` holds the head's outputs for those that are not rows of a set."""
    options = options.among(features.rows)
    if not scorers:
        return Scores(options, own)
    entries, queries, keys, mixes = [], {}, {}, {}
    for number, part in enumerate(options.parts):
        scorer = scorers.get(part.path)
        if not part.among:
            mine, own = jnp.split(own, [options.width(part)], -1)
            entries.append(mine)
        if scorer is None:
            continue
        hidden = scorer.hidden(features, part)
        if scorer.score is not None:
            entries.append(scorer.score(hidden).swapaxes(-1, -2).reshape(*own.shape[:-1], options.width(part)))
        if scorer.query is not None:
            queries[number] = scorer.query(hidden)
        if scorer.key is not None and scorer.mix is not None:
            keys[number], mixes[number] = scorer.key(hidden), scorer.mix
    return Scores(options, jnp.concatenate(entries, -1), queries, keys, mixes)

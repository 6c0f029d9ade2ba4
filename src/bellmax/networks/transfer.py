"""Encoders that do not simply learn with the rest: frozen, at a rate of their own, or another network's."""

from collections.abc import Callable, Container, Mapping
from typing import Any

import jax

from bellmax.compute import trees
from bellmax.data.experience import Tree
from bellmax.networks.custom import in_inference
from bellmax.networks.encoders import Encoder
from bellmax.networks.rules import encoder_paths


def frozen(model: Tree, rates: Mapping[str, float]) -> Tree:
    """Returns the model in which encoders with a rate of 0 get no gradient and keep their state."""
    paths = [path for path, rate in rates.items() if rate == 0]
    return _with_parts(model, paths, lambda _, part: jax.lax.stop_gradient(in_inference(part)))


def scaled(updates: Tree, rates: Mapping[str, float]) -> Tree:
    return _with_parts(updates, rates, lambda path, part: jax.tree.map(lambda change: rates[path] * change, part))


def with_encoder(model: Tree, encoder: Encoder) -> Tree:
    """Returns the model with this encoder's arrays copied into each of its encoders that has the same shapes."""

    def copied(own: Encoder) -> Encoder:
        if _form(own) != _form(encoder):
            return own
        return jax.tree.unflatten(jax.tree.structure(own), jax.tree.leaves(encoder))

    return trees.map_nodes(Encoder, copied, model)


def _form(encoder: Encoder) -> Any:
    """Returns what two encoders must share. Static fields are left out, since a factory may make new functions."""
    return [(path, leaf.shape) for path, leaf in jax.tree.leaves_with_path(encoder)], encoder.size


def _with_parts(tree: Tree, paths: Container[str], change: Callable[[str, Any], Any]) -> Tree:
    def changed(encoder: Encoder) -> Encoder:
        named = zip(encoder_paths(encoder.spec.inputs), encoder.parts, strict=True)
        return trees.replaced(encoder, parts=[change(path, part) if path in paths else part for path, part in named])

    return trees.map_nodes(Encoder, changed, tree) if paths else tree

"""What Bellmax decides about a model from the spec alone. Files state it, so a stored model keeps its own."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bellmax.data.actions import WIDEST_RANGE, ActionLayout
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.networks.config import Network
from bellmax.settings import Count, Positive, Settings

MAX_ONE_HOT = 512
"""Labels with more values than this are embedded."""
EMBEDDING_WIDTH = 32
PART_WIDTH = 64
"""A wider part of a nested observation is projected to this, so that it cannot drown the narrow ones."""
WIDEST_SCALED_RANGE = 2**16


class Convolution(Settings):
    channels: Count
    side: Count
    stride: Count


NATURE = (
    Convolution(channels=32, side=8, stride=4),
    Convolution(channels=64, side=4, stride=2),
    Convolution(channels=64, side=3, stride=1),
)
"""Mnih et al. (2015)."""
MINATAR = (Convolution(channels=16, side=3, stride=1),)
"""Young and Tian (2019), for a small grid."""


class Encoding(Settings):
    """How one array of the observation becomes a vector, unless the user brings an encoder for it."""

    encoder: Literal["numbers", "labels", "image"]
    scaling: Literal["none", "bounds", "log"] = "none"
    """Of integers: to [0, 1] by their bounds, or by a signed logarithm."""
    width: Count | None = None
    """Of a last dense layer, or of each label's embedding. None leaves numbers as they are, and labels one-hot."""
    channels_first: bool = False
    convolutions: tuple[Convolution, ...] = ()


class Rules(Settings):
    encodings: tuple[Encoding, ...]
    """For each array of the observation."""
    widest_range: Positive
    """An amount with wider bounds counts as unbounded."""
    dueling_centre: Literal["all", "legal"] = "all"
    """The options over which advantages sum to 0. With "legal", a value changes with a mask that no network sees."""
    critic_amounts: Literal["applied", "raw"] = "applied"
    """Whether a critic takes amounts as an environment would get them, and so as replay holds them."""

    @classmethod
    def chosen_for(cls, spec: EnvSpec, network: Network) -> "Rules":
        leaves = spec.observation.leaves
        encodings = tuple(_encoding(leaf, network.frames, alone=len(leaves) == 1) for leaf in leaves)
        return cls(encodings=encodings, widest_range=WIDEST_RANGE)


@dataclass(frozen=True)
class ModelSpec(EnvSpec):
    """An environment's spec with the rules. Agents pass it on to their models, so none of them knows of rules."""

    rules: Rules = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rules.encodings) != len(self.observation.leaves):
            raise BellmaxError("The rules must give one encoding for each array of the observation.")

    @classmethod
    def ruled_by(cls, rules: Rules, spec: EnvSpec) -> "ModelSpec":
        return cls(**_fields(spec), rules=rules)

    @cached_property
    def env(self) -> EnvSpec:
        return EnvSpec(**_fields(self))

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action, self.rules.widest_range)


def with_rules(spec: EnvSpec, network: Network) -> ModelSpec:
    """A spec that has no rules yet gets today's."""
    return spec if isinstance(spec, ModelSpec) else ModelSpec.ruled_by(Rules.chosen_for(spec, network), spec)


def _fields(spec: EnvSpec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in dataclasses.fields(EnvSpec)}


def label_count(leaf: ArraySpec) -> int:
    low, high = leaf.bounds
    return int((high.astype(np.int64) - low).max(initial=0)) + 1


def image_size(shape: tuple[int, ...], channels_first: bool) -> tuple[int, ...]:
    """Height and width."""
    return shape[1:] if channels_first else shape[:2]


def _encoding(leaf: ArraySpec, frames: int, alone: bool) -> Encoding:
    if leaf.categorical and (min(leaf.low), max(leaf.high)) != (0, 1):
        return Encoding(encoder="labels", width=EMBEDDING_WIDTH if label_count(leaf) > MAX_ONE_HOT else None)
    scaling = _scaling(leaf)
    if _is_image(leaf):
        first = _has_channels_first(leaf.shape)
        layers, width = (NATURE, 512) if min(image_size(leaf.shape, first)) >= 36 else (MINATAR, 128)
        return Encoding(encoder="image", scaling=scaling, width=width, channels_first=first, convolutions=layers)
    wide = not alone and frames * leaf.size > PART_WIDTH
    return Encoding(encoder="numbers", scaling=scaling, width=PART_WIDTH if wide else None)


def _scaling(leaf: ArraySpec) -> Literal["none", "bounds", "log"]:
    if leaf.storage.kind == "f":
        return "none"
    return "log" if max(leaf.high) - min(leaf.low) >= WIDEST_SCALED_RANGE else "bounds"


def _has_channels_first(shape: tuple[int, ...]) -> bool:
    if len(shape) != 3:
        return False
    return (shape[0] < shape[2] and shape[0] <= 4 < shape[1]) or shape[1] == shape[2] != shape[0]


def _is_image(leaf: ArraySpec) -> bool:
    if len(leaf.shape) == 2:
        return leaf.dtype == np.uint8 and min(leaf.shape) >= 16
    if len(leaf.shape) != 3 or not leaf.size or max(leaf.high) <= min(leaf.low):
        return False
    return min(image_size(leaf.shape, _has_channels_first(leaf.shape))) >= 5

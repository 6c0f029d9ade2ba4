"""What Bellmax decides about a model from the spec alone. Files store these rules, so a saved model keeps its own."""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from bellmax.data.actions import WIDEST_RANGE, ActionLayout
from bellmax.data.joins import Joins
from bellmax.data.sets import SetSpec, array_paths, leaves_by_path, row_of
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec
from bellmax.data.task import Task
from bellmax.errors import BellmaxError, suggest
from bellmax.networks.config import Network
from bellmax.networks.quantities import OptionOutputs
from bellmax.settings import Count, Natural, Positive, Settings

MAX_ONE_HOT = 512
"""Labels with more values than this are embedded."""
EMBEDDING_WIDTH = 32
PART_WIDTH = 64
"""A wider part of a nested observation is projected to this, so that it cannot dominate the narrow ones."""
MAX_SEPARATE_ARRAYS = 16
"""If there are more arrays of one kind than this, they are joined into one."""
MAX_LINEAR_FEATURES = 2048
WIDEST_SCALED_RANGE = 2**16
SHORTEST_SIDE = 5
SHORTEST_GREY_SIDE = 16
"""A smaller array of two axes is more likely a table than an image."""
MAX_IMAGE_FEATURES = 2**14
"""A larger image is halved until its dense layer has no more inputs than this."""


class Convolution(Settings):
    channels: Count
    side: Count
    stride: Count
    padded: bool = True
    """Adds zeros after the last row and column, where the stride would otherwise leave those out."""

    def output_size(self, size: tuple[int, ...]) -> tuple[int, ...]:
        rounded = math.ceil if self.padded else math.floor
        return tuple(max(rounded((length - self.side) / self.stride), 0) + 1 for length in size)


NATURE = (
    Convolution(channels=32, side=8, stride=4),
    Convolution(channels=64, side=4, stride=2),
    Convolution(channels=64, side=3, stride=1),
)
"""The convolutions of Mnih et al. (2015)."""
MINATAR = (Convolution(channels=16, side=3, stride=1),)
"""The convolutions of Young and Tian (2019), for a small grid."""
SHORTEST_SCREEN_SIDE = 36


class Encoding(Settings):
    """How one array of the observation becomes a vector, unless the user brings an encoder for it."""

    encoder: Literal["numbers", "labels", "image", "structure", "task", "effects"]
    """A set's flags and links are "structure", which is not encoded. Its other arrays are encoded row by row. A linear
    model takes an array as it is for its "effects", in place of its exact regression."""
    scaling: Literal["none", "bounds", "log"] = "none"
    """How integers that are not normalized are scaled: to [0, 1] by their bounds, or by a signed logarithm."""
    width: Count | None = None
    """The width of a last dense layer or a label's embedding. None leaves numbers as they are, and labels one-hot."""
    height_axis: Natural = 0
    """The axis of an image's height. The next one is its width, and all others are channels."""
    convolutions: tuple[Convolution, ...] = ()


class Rules(Settings):
    encodings: tuple[Encoding, ...]
    """The encoding of each array of the observation, where each `joined` group counts as one array."""
    joined: tuple[tuple[str, ...], ...] = ()
    """The groups of arrays that are joined into one, by their paths."""
    task_labels: tuple[str, ...] = ()
    """The cases that the networks can tell apart by the task's own input, such as the seats of a game."""
    widest_range: Positive
    """A continuous action with wider bounds than this counts as unbounded."""
    dueling_centre: Literal["all", "legal"] = "all"
    """The options over which advantages sum to 0. With "legal", a value changes with a mask that no network sees."""
    critic_amounts: Literal["applied", "raw"] = "applied"
    """Whether a critic sees continuous actions clipped and rounded, as the environment and replay get them."""
    module_mode: Literal["training", "inference"] = "training"
    """The mode in which a user's modules are called while they learn."""
    ordered: tuple[str, ...] = ()
    """The paths of the sets whose rows get their position as an input."""
    linear_shortcuts: bool = False
    """Whether a linear model that is too large drops its products or uses random features, as in version 2."""
    quantities: bool = False
    """Whether the values of an integer `Box` action share outputs. Otherwise each has one, as a label does."""

    @classmethod
    def chosen_for(cls, spec: EnvSpec, network: Network, linear: bool = False, joins: bool = True) -> "Rules":
        """A `linear` model gets numbers as they are, since no later layer could undo a scaling or a projection."""
        leaves = encoded_leaves(spec)
        structure = {path for each in spec.sets for path in (each.present, each.links)}
        sparse = spec.task.sparse_inputs - network.encoders.keys() if linear else frozenset()
        by_path = {}
        for path, leaf in zip(array_paths(spec.observation), leaves, strict=True):
            if path in structure:
                by_path[path] = Encoding(encoder="structure")
            elif path in sparse:
                by_path[path] = Encoding(encoder="effects")
            else:
                usual = _encoding(leaf, network.frames, alone=len(leaves) == 1 or path in spec.counts, task=spec.task)
                by_path[path] = _for_a_linear_model(leaf, network.frames, usual) if linear else usual
        groups = _groups(spec, network, by_path) if joins else ()
        grouped = {path for group in groups for path in group}
        encodings = tuple(each for path, each in by_path.items() if path not in grouped)
        encodings += tuple(by_path[group[0]] for group in groups)
        labels = spec.task.input_labels if joins else ()
        encodings += (Encoding(encoder="task", width=len(labels)),) if labels else ()
        return cls(
            encodings=encodings,
            joined=groups,
            task_labels=labels,
            widest_range=WIDEST_RANGE,
            ordered=_ordered(spec),
            quantities=not linear,
        )


@dataclass(frozen=True)
class ModelSpec(EnvSpec):
    """An environment's spec with the rules. Agents pass it on to their models, so none of them knows of rules."""

    rules: Rules = dataclasses.field(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.rules.encodings) != len(self.joins.space.leaves):
            raise BellmaxError("The rules must give one encoding for each array of the observation.")

    @classmethod
    def ruled_by(cls, rules: Rules, spec: EnvSpec) -> "ModelSpec":
        return cls(**_fields(spec), rules=rules)

    @cached_property
    def env(self) -> EnvSpec:
        return EnvSpec(**_fields(self))

    @cached_property
    def joins(self) -> Joins:
        return Joins(self.observation, self.rules.joined, tuple(each for each in self.received.fields if each.is_input))

    @cached_property
    def received(self) -> EnvSpec:
        """The spec of the rollouts that reach a learner, with the task's input among their fields."""
        return self.env.with_fields([self.task.input_class.field] if self.rules.task_labels else [])

    @cached_property
    def inputs(self) -> EnvSpec:
        """The spec of the observations as replay and the networks see them, with their arrays joined."""
        return dataclasses.replace(self.env, observation=self.joins.space)

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action, self.rules.widest_range, self.options)

    @cached_property
    def outputs(self) -> OptionOutputs:
        return OptionOutputs.of(self.action, self.options, self.rules.quantities)


def with_rules(spec: EnvSpec, network: Network, linear: bool = False, joins: bool = True) -> ModelSpec:
    """Returns the spec with the default rules, unless it has rules already."""
    if isinstance(spec, ModelSpec):
        return spec
    return ModelSpec.ruled_by(Rules.chosen_for(spec, network, linear, joins), spec)


def _fields(spec: EnvSpec) -> dict[str, Any]:
    return {field.name: getattr(spec, field.name) for field in dataclasses.fields(EnvSpec)}


def has_image(spec: EnvSpec, network: Network) -> bool:
    return any(encoding.encoder == "image" for encoding in with_rules(spec, network).rules.encodings)


def label_count(leaf: ArraySpec) -> int:
    low, high = leaf.bounds
    return int((high.astype(np.int64) - low).max(initial=0)) + 1


def encoded_leaves(spec: EnvSpec) -> list[ArraySpec]:
    """Returns the spec that each encoder takes: a whole array, or one row of a set's array."""
    named = leaves_by_path(spec.observation).items()
    return [row_of(leaf) if path in spec.counts else leaf for path, leaf in named]


def encoder_paths(spec: EnvSpec) -> list[str]:
    """Returns each array's name in `Network.encoders`. A set with a single array of rows gives it the set's name."""
    names = {each.rows[0]: each.path for each in spec.sets if len(each.rows) == 1 and each.form != "arrays"}
    return [names.get(path, path) for path in array_paths(spec.observation)]


def require_encoder_paths(names: Iterable[str], spec: EnvSpec, setting: str) -> None:
    known = encoder_paths(spec)
    for name in names:
        if name not in known:
            hint = suggest(name, known)
            raise BellmaxError(f"{setting} names {name!r}, which is no array of the observation. {hint}")


def _ordered(spec: EnvSpec) -> tuple[str, ...]:
    chosen_among = {part.among for part in spec.options.parts}

    def is_ordered(each: SetSpec) -> bool:
        usual = each.form in ("sequence", "stack") and each.path not in chosen_among
        return usual if each.ordered is None else each.ordered

    return tuple(each.path for each in spec.sets if is_ordered(each))


def _for_a_linear_model(leaf: ArraySpec, frames: int, usual: Encoding) -> Encoding:
    is_labels = usual.encoder == "labels"
    features = frames * leaf.size * (label_count(leaf) if is_labels else 1)
    if features > MAX_LINEAR_FEATURES:
        return usual
    return Encoding(encoder="labels" if is_labels else "numbers")


def _groups(spec: EnvSpec, network: Network, encodings: dict[str, Encoding]) -> tuple[tuple[str, ...], ...]:
    """Returns groups of arrays to join. Their encoders have no weights, so joining does not change the features."""
    kinds: dict[Any, list[str]] = {}
    for path, leaf in leaves_by_path(spec.observation).items():
        encoding = encodings[path]
        if encoding.width is None and path not in spec.counts and path not in network.encoders and leaf.size:
            labels = label_count(leaf) if leaf.categorical and encoding.encoder != "effects" else None
            kinds.setdefault((leaf.dtype, leaf.storage, labels, encoding), []).append(path)
    return tuple(tuple(paths) for paths in kinds.values() if len(paths) > MAX_SEPARATE_ARRAYS)


def _encoding(leaf: ArraySpec, frames: int, alone: bool, task: Task) -> Encoding:
    if leaf.categorical and (min(leaf.low), max(leaf.high)) != (0, 1):
        return Encoding(encoder="labels", width=EMBEDDING_WIDTH if label_count(leaf) > MAX_ONE_HOT else None)
    scaling = _scaling(leaf)
    if (axis := _height_axis(leaf)) is not None:
        layers = _convolutions(leaf.shape[axis : axis + 2], small=task.grid_convolutions or MINATAR)
        width = 512 if len(layers) >= len(NATURE) else 128
        return Encoding(encoder="image", scaling=scaling, width=width, height_axis=axis, convolutions=layers)
    wide = not alone and frames * leaf.size > PART_WIDTH
    return Encoding(encoder="numbers", scaling=scaling, width=PART_WIDTH if wide else None)


def _scaling(leaf: ArraySpec) -> Literal["none", "bounds", "log"]:
    if leaf.storage.kind == "f":
        return "none"
    return "log" if max(leaf.high) - min(leaf.low) >= WIDEST_SCALED_RANGE else "bounds"


def _height_axis(leaf: ArraySpec) -> int | None:
    """Returns the height axis if the array is an image. A square of adjacent axes wins, and then the largest plane."""
    shape = leaf.shape
    if not 2 <= len(shape) <= 4 or not leaf.size or max(leaf.high) <= min(leaf.low) or _is_table(leaf):
        return None
    shortest = SHORTEST_GREY_SIDE if len(shape) == 2 else SHORTEST_SIDE
    planes = {axis: sides for axis, sides in enumerate(pairwise(shape)) if min(sides) >= shortest}
    return max(planes, key=lambda axis: (planes[axis][0] == planes[axis][1], math.prod(planes[axis])), default=None)


def _is_table(leaf: ArraySpec) -> bool:
    """Whether the array is like a table of steps by features, for which convolutions would only cost time."""
    if len(leaf.shape) != 2 or leaf.storage.kind != "f":
        return False
    rows, columns = leaf.shape
    return rows != columns and min(rows, columns) < SHORTEST_SCREEN_SIDE and min(leaf.low) < 0


def _convolutions(size: tuple[int, ...], small: tuple[Convolution, ...]) -> tuple[Convolution, ...]:
    layers = NATURE if min(size) >= SHORTEST_SCREEN_SIDE else small
    for layer in layers:
        size = layer.output_size(size)
    while math.prod(size) * layers[-1].channels > MAX_IMAGE_FEATURES:
        layers += (Convolution(channels=layers[-1].channels, side=3, stride=2),)
        size = layers[-1].output_size(size)
    return layers

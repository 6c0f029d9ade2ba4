"""The settings of a network."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, Literal

from bellmax.errors import BellmaxError
from bellmax.settings import Count, Settings
from bellmax.settings.resolution import with_defaults
from bellmax.settings.schema import Width, at_most

Activation = Literal["tanh", "relu", "silu", "elu"]
Factory = Callable[..., Any]

MAX_LAYERS = 64
MAX_FRAMES = 256


class Network(Settings):
    """The shape of every network of an agent: encoders, then a memory, then a torso and a head.

    A factory takes the spec of its input, which has `shape` and `dtype`, and a random key. It returns
    any Equinox module that maps one input, without a batch axis, to a vector.
    """

    hidden: tuple[Width, ...] | None = None
    """The widths of the hidden layers. None takes the agent's default."""
    activation: Activation | None = None
    """The activation function of the hidden layers. None takes the agent's default."""
    layer_norm: bool | None = None
    """Applies layer normalization before each hidden layer's activation. None takes the agent's default."""
    memory: Literal["lstm", "gru"] | Factory | None = None
    """The recurrent cell. In Python it may also be a factory of your own, whose module has `initial_carry()`."""
    memory_size: Width = 64
    """The number of units in the LSTM or GRU."""
    frames: Count = 1
    """The number of recent observations that are stacked, on a new first axis."""
    set_width: Width = 32
    """The size of each entity's vector, where the observation has a set."""
    set_rounds: Annotated[int, at_most(MAX_LAYERS)] = 2
    """The rounds of message passing between a set's entities, and so how many links away each entity can see."""
    encoders: dict[str, Factory] = dataclasses.field(default_factory=dict, hash=False)
    """Your own encoders, as factories `(spec, key)` by observation key: "lidar", "arm.joints", or "observation" for a
    bare array. The encoder of a set takes one row."""
    torso: Factory | None = None
    """A factory `(spec, key)` in place of the hidden layers."""
    head: Factory | None = None
    """A factory `(spec, outputs, key)` in place of each network's last layer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.hidden or ()) > MAX_LAYERS or self.frames > MAX_FRAMES:
            raise BellmaxError(f"A network has at most {MAX_LAYERS} hidden layers and {MAX_FRAMES} frames.")

    def completed_by(self, chosen: "Network") -> "Network":
        """Returns this network with the values of `chosen` wherever it leaves a setting to the agent."""
        choices = {"hidden": chosen.hidden, "activation": chosen.activation, "layer_norm": bool(chosen.layer_norm)}
        return with_defaults(self, **{name: value for name, value in choices.items() if getattr(self, name) is None})

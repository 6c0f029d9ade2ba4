"""The one declaration of shapes. Everything else derives its own from an `EnvSpec`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import gymnasium
import numpy as np

from bellmax.data import spaces
from bellmax.data.actions import ActionLayout
from bellmax.data.experience import Rollout, TimeStep, blank_carry
from bellmax.data.spaces import Space
from bellmax.errors import BellmaxError
from bellmax.settings.tables import differences


@dataclass(frozen=True)
class EnvSpec:
    """What one environment shows and takes."""

    observation: Space
    """Without the mask, so that no encoder or normalizer can touch it."""
    action: Space
    masked: bool = False
    mask_key: str | None = None
    """The key of the mask in raw observations, if they hold it."""
    info: tuple[str, ...] = ()
    extras: tuple[str, ...] = ()
    """The names in `TimeStep.extras`."""

    def __post_init__(self) -> None:
        if not self.layout.sizes and self.masked:
            raise BellmaxError("The environment gives an action mask, but no part of its action is discrete.")

    @classmethod
    def of(cls, observation: Any, action: Any, mask_key: str, masked: bool, info: tuple[str, ...]) -> "EnvSpec":
        """The spec of two Gymnasium spaces. `masked` tells of a mask outside the observation."""
        inside = isinstance(observation, gymnasium.spaces.Dict) and mask_key in observation.spaces
        if inside:
            observation = gymnasium.spaces.Dict([(key, part) for key, part in observation.items() if key != mask_key])
        elif not masked and mask_key != "action_mask":
            raise BellmaxError(f"mask_key is {mask_key!r}, but neither the observation nor info has that key.")
        converted = spaces.from_gymnasium(observation, "observation"), spaces.from_gymnasium(action, "action")
        return cls(*converted, masked or inside, mask_key if inside else None, info)

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action)

    def mask_in(self, observation: Any) -> Any:
        """The mask inside a raw observation."""
        if self.mask_key not in observation:
            raise BellmaxError(
                f'observation["{self.mask_key}"] is missing; the keys that came are {list(observation)}.'
            )
        return observation[self.mask_key]

    def unpack(self, mask: Any, xp: Any = np) -> Any:
        """`TimeStep.mask` as `bool[..., choices]`."""
        return None if mask is None else xp.unpackbits(mask, axis=-1, count=self.layout.choices).astype(bool)

    def blank_step(self, batch: tuple[int, ...]) -> TimeStep:
        return TimeStep(
            spaces.zeros(self.observation, batch),
            np.zeros(batch, np.float32),
            np.ones(batch, bool),
            np.zeros(batch, bool),
            np.zeros(batch, bool),
            np.full((*batch, -(-self.layout.choices // 8)), 255, np.uint8) if self.masked else None,
            {key: np.zeros(batch, np.float32) for key in self.info} or None,
            {key: np.zeros(batch, np.float32) for key in self.extras} or None,
        )

    def blank_rollout(self, length: int, columns: int, carry: Any = None) -> Rollout:
        carry = blank_carry(carry, length + 1, columns)
        return Rollout(
            self.blank_step((length + 1, columns)), spaces.zeros(self.action, (length, columns)), carry=carry
        )

    def require_same(self, other: "EnvSpec", mine: str, theirs: str, any_order: bool = False) -> None:
        """Refuses a spec on which the same policy could not act, naming what differs.

        Values go by their keys, so most uses take `any_order` of those. A mask's bits never do.
        """
        if found := differences(_summary(self, any_order), _summary(other, any_order)):
            raise BellmaxError(f"{theirs} does not fit {mine}: {'; '.join(found):.600}.")

    def ordered_like(self, other: "EnvSpec") -> Self:
        """With the keys in the order of a spec that is otherwise the same."""
        return dataclasses.replace(self, observation=other.observation, action=other.action)

    def to_json(self) -> dict[str, Any]:
        nests = {"observation": spaces.to_json(self.observation), "action": spaces.to_json(self.action)}
        extras = {"extras": list(self.extras)} if self.extras else {}
        return nests | {"masked": self.masked, "mask_key": self.mask_key, "info": list(self.info)} | extras

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "EnvSpec":
        observation, action = (spaces.from_json(data[name], name) for name in ("observation", "action"))
        return cls(
            observation, action, data["masked"], data["mask_key"], tuple(data["info"]), tuple(data.get("extras", ()))
        )


def _summary(spec: EnvSpec, any_order: bool) -> dict[str, Any]:
    leaves = (*spec.observation.leaves, *spec.action.leaves)
    summary: dict[str, Any] = {leaf.name: spaces.to_json(leaf) for leaf in leaves}
    masked = [leaf for leaf in spec.action.leaves if spec.masked and ActionLayout(leaf).sizes]
    return summary | {
        "the order of keys": [leaf.name for leaf in (masked if any_order else leaves)],
        "masked": spec.masked,
    }

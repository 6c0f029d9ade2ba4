"""The fields of a step beyond its observation, reward and flags. Only the spec declares them."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import numpy as np

from bellmax.errors import BellmaxError
from bellmax.settings import Count, Settings

DISCOUNT = "discount"
"""The field that holds a step's own discount, which multiplies gamma."""
INFO = "info/"
"""The prefix of the fields that hold the keys of `Env(info=)`."""
WEIGHT = "log/weight"
"""The field that holds how much a logged decision counts in learning."""
BUCKET, BUCKETS = "log/bucket", 2**15
"""The field that holds a logged decision's hash, and its number of values. Policies count these to know their rows."""

PENALTY, REWARD_FACTOR = "update/penalty", "update/reward_factor"
"""The fields that a wrapper of the update may produce to have learning see (reward - penalty) * factor."""
IS_PRICED = "update/is_priced"
"""The field that says whether any limit has a price, and so binds the policy."""

Producer = Literal["environment", "policy", "update"]


class StepField(Settings):
    """Declares an array that each step carries through rollouts, replay and datasets to an agent's update."""

    name: str = dataclasses.field(kw_only=False)
    shape: tuple[Count, ...] = ()
    """The shape for one step."""
    dtype: Literal["float32", "int32", "bool"] = "float32"
    default: tuple[float, ...] = (0.0,)
    """The value for a step that has none. It is one number, or one for each element of the last axis."""
    producer: Producer = "policy"
    """An environment's field is in the `TimeStep` that an action led to, and a policy's is in `Rollout.extras`.
    A wrapper of the update computes its field from experience that is about to be learned from, and it is not stored.
    """
    info_key: str | None = None
    """The key in info from which an environment's field is read."""
    is_input: bool = False
    """Whether the actor sees it, as one more array of the observation."""

    @property
    def is_info(self) -> bool:
        return self.name.startswith(INFO)


LOGGED_FIELDS = (
    StepField(WEIGHT, default=(1.0,), producer="environment"),
    StepField(BUCKET, dtype="int32", default=(-1.0,), producer="environment"),
)


def declared_fields(info: Iterable[str], discount_key: str | None) -> tuple[StepField, ...]:
    """Returns the fields that the options of an `Env` ask for."""
    keys = {INFO + key: key for key in info}
    kept = tuple(StepField(name, producer="environment", info_key=key) for name, key in keys.items())
    if discount_key is None:
        return kept
    return *kept, StepField(DISCOUNT, default=(1.0,), producer="environment", info_key=discount_key)


def filled_fields(
    declared: Iterable[StepField], batch: tuple[int, ...], given: Mapping[str, Any] = {}, xp: Any = np
) -> dict[str, Any]:
    """Returns an array for each declared field: the given one in the declared dtype, or else the default."""
    arrays = {}
    for field in declared:
        shape = (*batch, *field.shape)
        if field.name not in given:
            arrays[field.name] = xp.full(shape, np.squeeze(field.default), field.dtype)
        elif (found := np.shape(given[field.name])) == shape:
            arrays[field.name] = xp.asarray(given[field.name], field.dtype)
        else:
            raise BellmaxError(
                f"The field {field.name!r} is declared with shape {field.shape}, so its array must have shape {shape}, "
                f"but it has {found}."
            )
    return arrays


def info_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields that hold keys of `Env(info=)`, by those keys."""
    return {name.removeprefix(INFO): values for name, values in fields.items() if name.startswith(INFO)}

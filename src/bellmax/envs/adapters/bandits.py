"""The conventions of TF-Agents' bandits, which their specs do not express."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.data.declarations import BEST_REWARD, MASK_KEY, Declarations
from bellmax.errors import BellmaxError
from bellmax.tf_agents.array_spec import BoundedArraySpec, bounds, leaves
from bellmax.tf_agents.bandit_spec_utils import NUM_ACTIONS_FEATURE_KEY as NUM_ACTIONS
from bellmax.tf_agents.bandit_spec_utils import PER_ARM_FEATURE_KEY as PER_ARM
from bellmax.tf_agents.wrappers import PyEnvironmentBaseWrapper


def is_bandit(env: Any) -> bool:
    """Returns whether the environment's `_step` comes from a base class for bandits, which many projects copy."""
    while isinstance(env, PyEnvironmentBaseWrapper) and _needs_no_reset(env):
        env = env.wrapped_env()
    owner = next((base for base in type(env).__mro__ if "_step" in vars(base)), object)
    return getattr(vars(owner).get("_apply_action"), "__isabstractmethod__", False)


def _needs_no_reset(wrapper: PyEnvironmentBaseWrapper) -> bool:
    return type(wrapper)._reset is PyEnvironmentBaseWrapper._reset and not wrapper._handle_auto_reset  # noqa: SLF001


class OptimalReward:
    """Calls an environment's `compute_optimal_reward` at the moment when it refers to the context being acted on.

    A method with an argument is called before the step. Any other is called after it, as it looks one context back.
    """

    def __init__(self, env: Any, declared: Declarations) -> None:
        # It may cost more than the step, so it is called only on request.
        self._method = getattr(env, "compute_optimal_reward", None) if BEST_REWARD in declared.info else None
        parameters = inspect.signature(self._method).parameters.values() if self._method else ()
        self._takes_context = any(each.name == "observation" or each.default is each.empty for each in parameters)

    def before(self, observation: Any) -> Any:
        return np.copy(self._method(observation)) if self._method and self._takes_context else None

    def after(self, earlier: Any) -> Any:
        return self._method() if self._method and not self._takes_context else earlier


class Arms:
    """Turns the number of arms in use into the flags of a set, if a set names it, and otherwise into a mask."""

    def __init__(self, env: Any, declared: Declarations) -> None:
        spec = self.observation_spec = env.observation_spec()
        self._rows = _max_arms(spec)
        self._as_flags = self._rows > 0 and any(each.present == NUM_ACTIONS for each in declared.sets.values())
        self._as_mask = False
        if self._as_flags:
            self.observation_spec = {**spec, NUM_ACTIONS: BoundedArraySpec((self._rows,), np.int8, 0, 1)}
        elif self._rows:
            has_own_mask = declared.mask_key != MASK_KEY or MASK_KEY in spec or hasattr(env, "action_masks")
            self._as_mask = not has_own_mask and _is_choice_among(env.action_spec(), self._rows)

    def read(self, observation: Any, batch: tuple[int, ...]) -> tuple[Any, dict[str, Any]]:
        """Returns the observation for the policy, and the entries to add to info."""
        if not (self._as_flags or self._as_mask):
            return observation, {}
        count = observation.get(NUM_ACTIONS) if isinstance(observation, Mapping) else None
        if count is None or np.size(count) != math.prod(batch) or not 0 <= np.min(count) <= np.max(count) <= self._rows:
            raise BellmaxError(
                f'observation["{NUM_ACTIONS}"] must be a count from 0 to {self._rows} for each environment, '
                f"but is {count!r:.80}."
            )
        flags = np.arange(self._rows) < np.reshape(count, (*batch, 1))
        if self._as_flags:
            return {**observation, NUM_ACTIONS: flags.astype(np.int8)}, {}
        return observation, {MASK_KEY: flags}


def _max_arms(spec: Any) -> int:
    """Returns the largest number of arms, or 0 if the observation does not count them."""
    if not isinstance(spec, Mapping) or getattr(spec.get(NUM_ACTIONS), "shape", None) not in ((), (1,)):
        return 0
    shapes = [getattr(part, "shape", ()) for part in leaves(spec.get(PER_ARM))]
    return shapes[0][0] if shapes and shapes[0] else 0


def _is_choice_among(spec: Any, options: int) -> bool:
    if getattr(spec, "shape", None) not in ((), (1,)) or spec.dtype.kind not in "iu":
        return False
    low, high = bounds(spec)
    return bool(low == 0 and high == options - 1)

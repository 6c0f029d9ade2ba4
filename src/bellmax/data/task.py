"""What a feature, such as games or tables, says about a task. The core calls this and never asks which it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from bellmax import features
from bellmax.errors import BellmaxError


@dataclass(frozen=True)
class Task:
    """The task of an ordinary environment. This module loads no JAX, so arguments from higher layers are `Any`."""

    noun: ClassVar[str] = "environment"
    has_stale_steps: ClassVar[bool] = False
    """Whether even a fresh rollout holds a few steps that the previous policy chose."""
    has_unseen_label: ClassVar[bool] = False
    """Whether each categorical input has a value of its own for the labels that training never saw."""
    is_inferred: ClassVar[bool] = False
    """Whether the spaces were inferred from data, so that other data may give others for the same task."""
    grid_convolutions: ClassVar[tuple[Any, ...]] = ()
    """The layers that encode a small grid, if they are not the usual ones."""
    input_class: ClassVar[Any] = None
    """The `TaskInput` that networks take where there are `input_labels`."""
    policy_class: ClassVar[Any] = None
    """The subclass of `Policy` that users get, if the task needs one."""

    @property
    def input_labels(self) -> tuple[str, ...]:
        """The cases that a new network must be able to tell apart, beyond what the observation shows."""
        return ()

    @property
    def table(self) -> Any:
        return None

    @property
    def sparse_inputs(self) -> frozenset[str]:
        """The arrays of the observation that a linear model leaves out of its exact regression, to save time."""
        return frozenset()

    @property
    def derived_inputs(self) -> frozenset[str]:
        """The keys of the observation that `completed` adds, and that an export therefore does not take."""
        return frozenset()

    def completed(self, observation: Any, xp: Any) -> Any:
        """Turns a batch of an export's inputs into observations."""
        return observation

    def defaults_for(self, agent: Any, spec: Any) -> Mapping[str, Any]:
        """Returns the settings that suit this task better than the agent's usual defaults."""
        return {}

    def reader(self) -> Callable[[Any, bool], Any]:
        """Returns a function of what a user passes to a policy and whether it is a batch, which gives observations."""
        return lambda raw, is_batch: raw

    def action_from(self, action: Any, is_batch: bool) -> Any:
        """Turns a member of the action space, or a batch of them, into what the user gets."""
        return action

    def answer_from(self, by_option: Any) -> Any:
        """Turns a number for each option, such as its probability, into what the user gets."""
        return by_option

    def seated(self, policy_function: Any, name: str) -> Any:
        """Implements `Policy.seat`."""
        raise BellmaxError("This policy was not trained in a game, and so has no seats.")

    def with_rule(self, policy_function: Any, rule: Any) -> Any:
        """Returns the policy with the rule that it needs in order to act, which is None for most tasks."""
        if rule is not None:
            raise BellmaxError("This policy was not trained with max_correction, and so takes no rule.")
        return policy_function

    def player(self, policy_engine: Any) -> Any:
        """Returns the policy or rule that acts for this policy in the user's environment."""
        return policy_engine

    def exported(self, spec: Any, program: Any, example: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Returns the function of named arrays that an export holds, and an example of its inputs."""
        return program, example

    def objection_to_acting(self, policy_engine: Any) -> str | None:
        """Says why the policy cannot act on an observation alone, if it cannot."""
        return None

    def to_json(self) -> dict[str, Any]:
        """Returns the keys that the task adds to a stored spec."""
        return {}

    @classmethod
    def from_json(cls, spec: Mapping[str, Any]) -> "Task":
        return next((features.load(path).from_json(spec) for key, path in features.TASKS.items() if key in spec), cls())

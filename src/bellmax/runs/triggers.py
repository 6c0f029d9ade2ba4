"""Actions at intervals. A trigger fires after each round in which the steps pass a multiple of `every`."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple
from urllib.parse import quote

from bellmax.envs.base import Envs
from bellmax.errors import BellmaxError
from bellmax.export import programs
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import engine_of
from bellmax.runs.run import Run
from bellmax.runs.writer import RunWriter
from bellmax.settings import Count, Settings

Action = Callable[[Run], Any]


class Context(NamedTuple):
    """The parts of a run that a trigger may use while it is set up."""

    policy: PolicyFunction
    """The run's first policy. All later ones have the same structure."""
    envs: Envs | None
    writer: RunWriter | None
    count_steps: Callable[[int], None] = lambda steps: None
    """Takes the steps of an evaluation that Bellmax itself has added to the run."""


class Trigger(Settings, abc.ABC):
    every: Count = dataclasses.field(kw_only=False)
    """Steps between firings, over all environments."""

    @property
    def may_stop(self) -> bool:
        return False

    @abc.abstractmethod
    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        """Sets the trigger up and yields its action. This happens before the first step, so errors show at once."""


class Every(Trigger):
    """Calls `function(run)`. If it returns a dict of numbers, they are logged."""

    function: Action = dataclasses.field(kw_only=False)

    @property
    def may_stop(self) -> bool:
        return True

    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        return contextlib.nullcontext(self.function)


class Export(Trigger):
    """Writes the policy to `exports/<steps>.<format>` in the run folder, with its policy file beside it."""

    format: Literal["stablehlo", "onnx", "tflite"] = "stablehlo"
    sampled: bool = False
    """Whether to export the sampled policy, in place of the greedy one."""

    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        if context.writer is None:
            raise BellmaxError("Export writes into the run folder. Pass run_dir=, or call policy.export from Every.")
        programs.serializer(f".{self.format}")
        if self.sampled:
            context.policy.sampled()
        folder = context.writer.folder

        def write(run: Run) -> None:
            policy = run.policy.sampled() if self.sampled else run.policy
            policy.save(folder.export(run.steps, "policy"))
            if not engine_of(policy).objection:
                policy.export(folder.export(run.steps, self.format))
                return
            for seat in policy.spec.task.input_labels:
                policy.seat(seat).export(folder.export(run.steps, f"{quote(seat, safe='')}.{self.format}"))

        return contextlib.nullcontext(write)

"""Things to do at intervals. A trigger fires after each round in which the steps pass a multiple of `every`."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from bellmax.acting.evaluation import DEFAULT_EPISODES, DEFAULT_NUM_ENVS, DEFAULT_SEED, evaluate
from bellmax.data.specs import EnvSpec
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.policies import export
from bellmax.policies.policy import engine_of
from bellmax.runs.run import Run
from bellmax.runs.writer import RunWriter
from bellmax.settings import Count, Natural, Settings
from bellmax.settings.limits import Repeats
from bellmax.settings.schema import from_table

Action = Callable[[Run], Any]


class Context(NamedTuple):
    """What a trigger may use of the run that it is about to serve."""

    spec: EnvSpec
    envs: Envs | None
    writer: RunWriter | None


class Trigger(Settings, abc.ABC):
    every: Count = dataclasses.field(kw_only=False)
    """Steps between firings, over all environments."""

    @abc.abstractmethod
    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        """Gets ready before the first step, so that a fault in the set-up shows at once."""


class Every(Trigger):
    """Calls `function(run)`. If it returns a dict of numbers, they are logged."""

    function: Action = dataclasses.field(kw_only=False)

    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        return contextlib.nullcontext(self.function)


class Evaluate(Trigger):
    """Scores the greedy policy, logs `eval_return` and `eval_length`, and keeps the best as `best.policy`."""

    episodes: Repeats = DEFAULT_EPISODES
    """Episodes in each evaluation."""
    seed: Natural = DEFAULT_SEED
    """The same each time, so that scores differ by the policy alone."""
    max_episode_steps: Count | None = None
    """Cuts longer episodes."""
    env: Any = None
    """Where to evaluate, if not in fresh copies of the training environment."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.env, Mapping):
            object.__setattr__(self, "env", from_table(Env, self.env))

    @contextlib.contextmanager
    def opened(self, context: Context) -> Iterator[Action]:
        count = min(self.episodes, DEFAULT_NUM_ENVS)
        workers = min(context.envs.workers, count) if context.envs else 0
        with opened(self._env_beside(context.envs), None, workers, count, beside=context.envs) as envs:
            context.spec.require_same(envs.spec, "the training one", "The environment to evaluate in", any_order=True)

            def score(run: Run) -> dict[str, float]:
                policy = run.policy
                limit = self.max_episode_steps
                result = evaluate(policy, envs, episodes=self.episodes, seed=self.seed, max_episode_steps=limit)
                if context.writer:
                    context.writer.keep_if_best(engine_of(policy).function, float(result.returns.mean()))
                return {"eval_return": result.returns.mean(), "eval_length": result.lengths.mean()}

            yield score

    def _env_beside(self, trained: Envs | None) -> Any:
        if trained and (self.env is None or self.env is trained):
            return trained.source
        if self.env is None:
            raise BellmaxError("Evaluate needs an environment. Name one beside the dataset, or pass Evaluate(env=).")
        return self.env


class Export(Trigger):
    """Writes the greedy policy to `exports/<steps>.<format>` in the run folder, with its policy file beside it."""

    format: Literal["stablehlo", "onnx"] = "stablehlo"

    def opened(self, context: Context) -> contextlib.AbstractContextManager[Action]:
        if context.writer is None:
            raise BellmaxError("Export writes into the run folder. Pass run_dir=, or call policy.export from Every.")
        export.serializer(f".{self.format}")
        folder = context.writer.folder

        def write(run: Run) -> None:
            run.policy.save(folder.export(run.steps, "policy"))
            run.policy.export(folder.export(run.steps, self.format))

        return contextlib.nullcontext(write)

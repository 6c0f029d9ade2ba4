"""Things to do at intervals. A trigger fires after each round in which the steps pass a multiple of `every`."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from bellmax.acting.evaluation import DEFAULT_EPISODES, DEFAULT_NUM_ENVS, DEFAULT_SEED, evaluate
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.policies import export
from bellmax.runs.run import Run
from bellmax.settings import Count, Natural, Settings
from bellmax.settings.schema import from_table

Action = Callable[[Run], Any]


class Trigger(Settings, abc.ABC):
    every: Count = dataclasses.field(kw_only=False)
    """Steps between firings, over all environments."""

    @abc.abstractmethod
    def _open(self, run: Run) -> contextlib.AbstractContextManager[Action]:
        """Gets ready before the first step, so that a fault in the set-up shows at once."""


class Every(Trigger):
    """Calls `function(run)`. If it returns a dict of numbers, they are logged."""

    function: Action = dataclasses.field(kw_only=False)

    def _open(self, run: Run) -> contextlib.AbstractContextManager[Action]:
        return contextlib.nullcontext(self.function)


class Evaluate(Trigger):
    """Scores the greedy policy, logs `eval_return` and `eval_length`, and keeps the best as `best.policy`."""

    episodes: Count = DEFAULT_EPISODES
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
    def _open(self, run: Run) -> Iterator[Action]:
        trained, count = run._envs, min(self.episodes, DEFAULT_NUM_ENVS)
        env = trained and trained.source if self.env is None else self.env
        if env is None:
            raise BellmaxError("Evaluate needs an environment. Name one beside the dataset, or pass Evaluate(env=).")
        source = env.source if isinstance(env, Envs) else Env.of(env)
        if trained and (env is trained or (source.make is trained.source.make and not source.is_factory)):
            raise BellmaxError(
                "Evaluating in the object that is being trained in would break its episodes. "
                "Pass Evaluate(env=) a second one, or train from an id or a factory."
            )
        with opened(env, None, min(trained.workers, count) if trained else 0, default_count=count) as envs:
            run.policy.spec.require_same(envs.spec, "the training one", "The environment to evaluate in")

            def score(run: Run) -> dict[str, float]:
                options = {"episodes": self.episodes, "seed": self.seed, "max_episode_steps": self.max_episode_steps}
                result = evaluate(run.policy, envs, **options)  # type: ignore[arg-type]
                if run._folder:
                    run._folder.keep_if_best(run.policy, float(result.returns.mean()))
                return {"eval_return": result.returns.mean(), "eval_length": result.lengths.mean()}

            yield score


class Export(Trigger):
    """Writes the greedy policy to `exports/<steps>.<format>` in the run folder, with its policy file beside it."""

    format: Literal["stablehlo", "onnx"] = "stablehlo"

    def _open(self, run: Run) -> contextlib.AbstractContextManager[Action]:
        if run.run_dir is None:
            raise BellmaxError("Export writes into the run folder. Pass run_dir=, or call policy.export from Every.")
        export.serializer(f".{self.format}")
        folder = run.run_dir / "exports"

        def write(run: Run) -> None:
            run.policy.save(folder / f"{run.steps}.policy")
            run.policy.export(folder / f"{run.steps}.{self.format}")

        return contextlib.nullcontext(write)

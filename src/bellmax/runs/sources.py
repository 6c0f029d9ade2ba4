"""Where a run's experience comes from: this process, actors on Ray, or a dataset."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from bellmax.acting.actor import Actor
from bellmax.distributed.drivers import remote_driver
from bellmax.drivers.base import Driver
from bellmax.drivers.compiled import driver_for
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.envs.python.vector import VectorEnvs
from bellmax.errors import BellmaxError
from bellmax.learning.learner import Learner
from bellmax.offline.dataset import Dataset
from bellmax.offline.driver import OfflineDriver, replay_holding
from bellmax.policies.policy import Policy
from bellmax.runs.experiment import Experiment


def require_one(plan: Experiment, env: Any) -> None:
    if plan.dataset is None and plan.agent.offline:
        raise BellmaxError(f"{type(plan.agent).__name__} learns from logged data. Give it a dataset.")
    if plan.dataset is None and plan.env is None:
        raise BellmaxError("train needs an environment, or a dataset.")
    if plan.actors and plan.dataset:
        raise BellmaxError("Nothing acts while learning from a dataset. Leave out actors.")
    if plan.actors and plan.env and (isinstance(env, Envs) or not plan.env.is_factory):
        raise BellmaxError("Each actor makes environments of its own. Pass an id, a class or a function.")


@contextlib.contextmanager
def environments(plan: Experiment, env: Any) -> Iterator[tuple[Envs | None, Experiment]]:
    """The batch to act in, and the plan with its size. Where this process does not act, one serves for the spec."""
    if env is None:
        yield None, plan
    elif plan.dataset or plan.actors:
        with opened(env, None, 0, default_count=1) as envs:
            usual = envs.num_envs if isinstance(envs, VectorEnvs) else plan.agent.default_num_envs
            yield envs, dataclasses.replace(plan, num_envs=plan.num_envs or usual)
    else:
        with opened(env, plan.num_envs, plan.workers, plan.agent.default_num_envs) as envs:
            yield envs, dataclasses.replace(plan, num_envs=envs.num_envs)


@contextlib.contextmanager
def driver(plan: Experiment, envs: Envs | None, dataset: Any, start_from: Policy | None) -> Iterator[Driver]:
    options: dict[str, Any] = {
        "seed": plan.seed,
        "steps": plan.steps,
        "devices": plan.devices,
        "start_from": start_from,
    }
    if dataset is not None:
        data = Dataset(dataset, envs.spec if envs else None, plan.env.mask_key if plan.env else "action_mask")
        replay = replay_holding(data, plan.agent, plan.replay)
        yield OfflineDriver(data, Learner(plan.agent, data.spec, replay=replay, **options))
        return
    assert envs is not None and plan.num_envs is not None
    learner = Learner(plan.agent, envs.spec, replay=plan.replay, **options)
    if learner._buffer:
        learner._buffer._require_room_for(plan.num_envs)
    if plan.actors:
        workers = 0 if plan.workers == "auto" else plan.workers  # The actors are the parallelism.
        with remote_driver(plan.actors, envs.source, plan.num_envs, workers, plan.seed, learner) as remote:
            yield remote
    else:
        yield driver_for(Actor(envs, seed=plan.seed), learner)

"""Where a run's experience comes from: this process, actors on Ray, or a dataset."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from bellmax.acting.collectors import Collector, collector_for
from bellmax.acting.rules import rule_of
from bellmax.compute.devices import Devices
from bellmax.constraints.controller import with_penalty
from bellmax.data.specs import NOTHING, EnvSpec
from bellmax.datasets.reader import Dataset
from bellmax.distributed.drivers import remote_driver
from bellmax.drivers.base import Driver
from bellmax.drivers.choice import driver_for
from bellmax.drivers.offline import Data, offline_driver, replay_holding
from bellmax.envs.base import Envs
from bellmax.envs.make import Workers, opened
from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.python.vector import VectorEnvs
from bellmax.envs.source import Env
from bellmax.errors import warn
from bellmax.goals.hindsight import HindsightDriver
from bellmax.imitation.corrected_env import corrected
from bellmax.imitation.corrected_policy import CorrectionTask, HeldRule
from bellmax.imitation.defaults import from_rule
from bellmax.imitation.driver import ImitatingDriver
from bellmax.learning import footprint, warm_start
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.setup import Setup
from bellmax.learning.updates import update_for
from bellmax.policies import storage
from bellmax.policies.function import PolicyFunction
from bellmax.replay.config import Replay
from bellmax.runs.experiment import Experiment, LoadedDataset
from bellmax.storage.checkpoints import Checkpoint
from bellmax.tables.data import LogData
from bellmax.tables.log import Log, decisions_of

Origin = Checkpoint | PolicyFunction | None
"""What a learner's weights are loaded from. None means fresh weights."""


class Source(NamedTuple):
    """A run's environments and data. If this process does not act, it has one environment, which gives the spec."""

    spec: EnvSpec
    envs: Envs | None
    num_envs: int | None
    data: Data | None


@contextlib.contextmanager
def source_of(plan: Experiment, origin: Origin) -> Iterator[Source]:
    if plan.env is None:
        data = _data(plan, None, origin)
        yield Source(data.spec, None, plan.num_envs, data)
    elif plan.dataset is not None or plan.actors:
        with _opened(plan, None, min(_workers_of_an_actor(plan), 1), default_count=1) as envs:
            usual = envs.num_envs if isinstance(envs, VectorEnvs) else plan.agent.default_num_envs
            logged = None if plan.actors else _data(plan, envs, origin)
            yield Source((logged or envs).spec, envs, plan.num_envs or usual, logged)
    else:
        with _opened(plan, plan.num_envs, plan.workers, plan.agent.default_num_envs) as envs:
            if envs.source.has_own_timeout and isinstance(envs, PythonBatch) and not envs.workers:
                warn("The timeout cannot end a step that hangs in this process. Give the environments workers.")
            yield Source(envs.spec, envs, envs.num_envs, None)


def _training_env(plan: Experiment, env: Any) -> Any:
    if plan.max_correction is None:
        return env
    return corrected(env, rule_of(plan.rule, is_corrected=True), plan.max_correction)


@contextlib.contextmanager
def _opened(plan: Experiment, num_envs: int | None, workers: Workers, default_count: int) -> Iterator[Envs]:
    with opened(_training_env(plan, plan.env), num_envs, workers, default_count) as envs:
        if plan.max_correction is not None and plan.source:  # Evaluation plays in the user's own environment.
            envs.source, envs.spec = plan.source, dataclasses.replace(envs.spec, task=CorrectionTask())
        yield envs


@contextlib.contextmanager
def driver(plan: Experiment, source: Source, origin: Origin) -> Iterator[Driver]:
    envs, data = source.envs, source.data
    if data is not None:
        learner = _learner(plan, data.spec, replay_holding(data, plan.agent, plan.replay), origin)
        yield offline_driver(data, learner, origin if isinstance(origin, Checkpoint) else None)
        return
    assert envs is not None and plan.num_envs is not None
    if plan.replay and envs.seats:
        plan.replay.without_hindsight("a game")
    columns = plan.num_envs * envs.columns // envs.num_envs  # With actors, this batch is not of their size.
    learner = _learner(plan, envs.spec, plan.replay, origin, columns)
    if learner.source.store:
        learner.source.store.require_room_for(columns)
    if plan.actors:
        workers = _workers_of_an_actor(plan)
        env = _training_env(plan, envs.source)
        with remote_driver(plan.actors, env, plan.num_envs, columns, workers, plan.seed, learner) as remote:
            yield _imitating(plan, origin, remote, lambda: collector_for(envs, plan.seed))
        return
    collector, has_hindsight = collector_for(envs, plan.seed), plan.replay and plan.replay.hindsight
    local = HindsightDriver(collector, learner, plan.seed) if has_hindsight else driver_for(collector, learner)
    yield _imitating(plan, origin, local, lambda: collector)


def _imitating(plan: Experiment, origin: Origin, inner: Driver, collector: Callable[[], Collector]) -> Driver:
    if origin is not None or plan.imitation_steps is None:
        return inner
    return ImitatingDriver(inner, collector(), rule_of(plan.rule), plan.imitation_steps, plan.seed)


def _data(plan: Experiment, envs: Envs | None, origin: Origin) -> Data:
    spec = envs.spec if envs else None
    if not isinstance(plan.dataset, Log):
        source = plan.dataset.data if isinstance(plan.dataset, LoadedDataset) else plan.dataset
        return Dataset(source, spec, plan.source.declarations if plan.source else NOTHING)
    if isinstance(origin, Checkpoint):  # The log is read by the schema that the weights were learned with.
        with origin.part("learner", LearnerEngine.kind) as snapshot:
            saved = EnvSpec.from_json(snapshot["spec"])
        return LogData(decisions_of(plan.dataset), (spec or saved).logged(saved.is_logged), plan.agent)
    spec = spec or (plan.dataset.spec if origin is None else origin.model.spec.env)
    return LogData(decisions_of(plan.dataset), spec.logged(), plan.agent)


def _workers_of_an_actor(plan: Experiment) -> int:
    """Returns the workers for each actor. Actors already run in parallel, so "auto" adds one only for a timeout."""
    if not isinstance(plan.env, Env) or not plan.env.is_factory:
        return 0
    return int(plan.env.has_own_timeout) if plan.workers == "auto" else plan.workers


def _learner(plan: Experiment, spec: EnvSpec, replay: Replay | None, origin: Origin, columns: int = 0) -> LearnerEngine:
    if plan.run_dir:  # This comes first, since compiling for a spec with too many arrays would take minutes.
        storage.require_storable(spec)
    setup = with_penalty(Setup.chosen_for(plan.agent, spec, replay))
    setup = from_rule(setup, is_bounded=plan.max_correction is not None) if plan.is_from_rule else setup
    setup = setup if plan.dataset is None else setup.in_phase(None)
    if isinstance(origin, Checkpoint):
        with origin.part("learner", LearnerEngine.kind) as snapshot:
            setup = setup.saved_in(snapshot)
    elif origin is not None:
        setup = warm_start.setup_from(origin, setup)
    if columns:
        actors = plan.actors.count if plan.actors else 1
        footprint.require_room_for_rounds(update_for(setup), columns, actors, Devices(plan.devices))
    learner = LearnerEngine(setup, plan.seed, plan.steps, plan.devices)
    learner.rule = None if plan.max_correction is None else HeldRule(rule_of(plan.rule))
    if isinstance(origin, PolicyFunction):
        learner.start_from(origin)
    return learner

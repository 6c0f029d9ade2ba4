"""`train`: a short loop over the actor, the learner, triggers and checkpoints."""

import contextlib
import functools
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from bellmax.agents.base import Agent
from bellmax.compute.memory import keeping_freed_memory
from bellmax.data.specs import EnvSpec
from bellmax.distributed.config import Actors
from bellmax.envs.base import Envs
from bellmax.evaluation.start import Start
from bellmax.learning import warm_start
from bellmax.learning.updates import model_shapes
from bellmax.policies import storage
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import Policy, engine_of
from bellmax.replay.config import Replay
from bellmax.runs import sources
from bellmax.runs.display import Display
from bellmax.runs.evaluate import default_evaluation
from bellmax.runs.experiment import Experiment
from bellmax.runs.loop import Loop
from bellmax.runs.opponents import KeptOpponents
from bellmax.runs.rescoring import scored_anew
from bellmax.runs.run import Run
from bellmax.runs.saving import require_savable
from bellmax.runs.signals import Signals
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.runs.triggers import Action, Context, Trigger
from bellmax.runs.writer import RunWriter
from bellmax.settings.resolution import given_only, with_defaults
from bellmax.settings.schema import Default
from bellmax.settings.tags import CODE
from bellmax.storage.checkpoints import Checkpoint
from bellmax.storage.files import PathLike
from bellmax.storage.folder import RunFolder

DEFAULT_SEED = Default(0)


def train(
    agent: Agent,
    env: Any = None,
    *,
    steps: int | None = None,
    num_envs: int | None = None,
    workers: int | Literal["auto"] = 0,
    seed: int = DEFAULT_SEED,
    replay: Replay | None = None,
    actors: int | Actors | None = None,
    devices: int | Literal["all"] = 1,
    dataset: Any = None,
    run_dir: PathLike | None = None,
    checkpoint_every: int | None = None,
    resume: bool = False,
    start_from: Policy | PathLike | None = None,
    triggers: Iterable[Trigger] = (),
    log_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains an agent. The same arguments give the same bits, except for an off-policy agent with `actors`.

    Args:
        agent: Such as `PPO()` or `DQN()`.
        env: Anything that `make_envs` takes, or its result. With a dataset it only serves to evaluate.
        steps: Real transitions over all environments. The run ends with the step of the batch that reaches them.
            Only a linear bandit on a `Log` needs none: it takes each row once.
        num_envs: For each actor. By default 8 for an on-policy agent, and 1 for an off-policy one.
        workers: As for `make_envs`. It never changes the result.
        seed: Fixes the weights, the environments and all that is drawn.
        replay: For an off-policy agent. The default is `Replay()`.
        actors: How many actors collect on Ray, or an `Actors`. Without them this process collects.
        devices: How many local devices share each batch, or "all".
        dataset: A `Log`, or a Minari dataset or its folder or id, to learn from in place of acting.
            A step is then one update.
        run_dir: Where the configuration, metrics, checkpoints and policy go. Without it nothing is written.
        checkpoint_every: Steps between checkpoints. The default is about once a minute.
        resume: Continues the run in `run_dir`, or starts one. `steps` stays the total.
            A setting that you do not give takes the run's stored value.
        start_from: A policy, policy file or run folder whose weights a new run starts with.
        triggers: Any of `Evaluate`, `Export` and `Every`.
        log_every: Steps between rows of metrics. The default is a hundredth of the run, and at most 10,000.
        progress: Shows progress and a summary on standard error.
    """
    plan = Experiment.of(
        agent,
        env=env,
        dataset=dataset,
        steps=steps,
        num_envs=num_envs,
        workers=workers,
        seed=seed,
        devices=devices,
        replay=replay,
        actors=actors,
        run_dir=run_dir,
        start_from=start_from,
        checkpoint_every=checkpoint_every,
        log_every=log_every,
        triggers=triggers,
    )
    return run_experiment(plan, resume, progress)


def run_experiment(plan: Experiment, resume: bool, progress: bool = True) -> Run:
    started = time.perf_counter()
    plan.require_runnable(resume)
    plan = plan.with_log_read()
    with contextlib.ExitStack() as stack:
        writer = stack.enter_context(RunWriter(RunFolder(plan.run_dir), resume)) if plan.run_dir else None
        plan, loop, actions, title = _set_up(plan, writer, stack)
        run = Run(loop)
        scores = {trigger.metric: trigger.name for trigger in plan.evaluations}
        with Signals() as signals, Display(title, loop.total, progress, scores) as display, keeping_freed_memory():
            loop.go([(every, functools.partial(action, run)) for every, action in actions], display, signals, started)
    signals.pass_on()
    return run


def _set_up(
    given: Experiment, writer: RunWriter | None, stack: contextlib.ExitStack
) -> tuple[Experiment, Loop, list[tuple[int, Action]], str]:
    """Returns the final plan, the loop at its first step or newest checkpoint, the triggers' actions, and a title."""
    stored = writer.folder.settings() if writer and writer.folder.has_progress else {}
    policy = None if writer and writer.folder.saved_checkpoints() else _policy_to_start_from(given)
    if policy is not None:
        given = with_defaults(given, agent=warm_start.agent_from(policy, given.agent))
    opening = given.final(stored=stored)
    if writer and stored:
        allowed = texts_in(given.to_table())
        StoredFile(writer.folder.configuration, writer.folder.origin, allowed, offers_flag=False).check(opening)
    checkpoint = writer.newest_checkpoint() if writer else None
    source = stack.enter_context(sources.source_of(opening, checkpoint or policy))
    envs = source.envs
    plan = with_defaults(given.final(source.spec, stored), num_envs=source.num_envs)
    kept = given.final(source.spec).taken_from(plan) if stored else []
    if not plan.evaluations and plan.dataset is None:
        plan = with_defaults(plan, evaluate=default_evaluation(envs, plan.agent, plan.steps))
    if writer and stored:
        plan.require_unchanged(stored, writer.folder.path)

    opponents = KeptOpponents(writer.folder if writer else None, is_resumed=bool(stored))
    plan = opponents.in_plan(plan)
    stack.enter_context(opponents.in_batch(envs))
    driver = stack.enter_context(sources.driver(plan, source, checkpoint or policy))
    context = Context(driver.learner.policy.function, envs, writer)
    best = scored_anew(plan, stored, context) if stored and _steps_in(checkpoint) < plan.steps else []
    actions = [(trigger.every, stack.enter_context(trigger.opened(context))) for trigger in plan.all_triggers]
    loop = Loop(plan.to_table(), driver, Start(plan.env_for_comparison, plan.steps), writer)
    if writer and checkpoint:
        writer.restore(checkpoint, loop.parts)
    if writer and driver.learner.steps < plan.steps:
        require_savable(plan, driver, writer.folder)
        opponents.save()
        writer.save_settings(plan.to_table(), best)
    return plan, loop, actions, _title(plan, envs, source.spec, driver.learner.steps, kept)


def _steps_in(checkpoint: Checkpoint | None) -> int:
    return int(Path(checkpoint.path).stem) if checkpoint else 0


def _policy_to_start_from(plan: Experiment) -> PolicyFunction | None:
    if plan.start_from is None:
        return None
    if isinstance(plan.start_from, Policy):
        return engine_of(plan.start_from).function
    code_alone = given_only(plan.agent.network, {})  # Whether the rest fits shows once the agent has built its model.
    return storage.load(plan.start_from, code_alone, lambda spec: type(model_shapes(plan.agent, spec)))


def _title(plan: Experiment, envs: Envs | None, spec: EnvSpec, steps: int, kept: list[str]) -> str:
    name = plan.task_name
    actors = f"{_counted(plan.actors.count, 'actor')} of " if plan.actors else ""
    parts = ["logged data" if plan.dataset is not None else actors + _counted(plan.num_envs, spec.task.noun)]
    parts += [_counted(envs.workers, "worker")] if envs and envs.workers else []
    parts += [f"resuming at step {steps:,}"] if steps else []
    parts += [f"writing to {plan.run_dir}"] if plan.run_dir else []
    title = f"{type(plan.agent).__name__}{'' if name == CODE else f' on {name}'}: {', '.join(parts)}"
    return f"{title}\nThe run keeps its own {', '.join(kept)}." if kept else title


def _counted(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

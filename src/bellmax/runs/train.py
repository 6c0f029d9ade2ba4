"""`train`: a short loop over the actor, the learner, triggers and checkpoints."""

import contextlib
import os
import time
from collections.abc import Iterable
from typing import Any, Literal

from bellmax.agents.base import Agent
from bellmax.distributed.config import Actors
from bellmax.envs.base import Envs
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError
from bellmax.learning.learner import replay_for
from bellmax.policies.policy import Policy, load_policy
from bellmax.replay.config import Replay
from bellmax.runs import sources
from bellmax.runs.display import Display
from bellmax.runs.experiment import Experiment, require_unchanged
from bellmax.runs.folder import RunFolder
from bellmax.runs.loop import Loop
from bellmax.runs.run import Run
from bellmax.runs.signals import Signals
from bellmax.runs.triggers import Evaluate, Export, Trigger
from bellmax.settings import checked
from bellmax.settings.schema import CODE
from bellmax.storage.configurations import write_table
from bellmax.storage.files import PathLike


def train(
    agent: Agent,
    env: Any = None,
    *,
    steps: int,
    num_envs: int | None = None,
    workers: int | Literal["auto"] = 0,
    seed: int = 0,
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
        steps: Real transitions over all environments. The run ends with the round that reaches them.
        num_envs: For each actor. By default 8 for an on-policy agent, and 1 for an off-policy one.
        workers: As for `make_envs`. It never changes the result.
        seed: Fixes the weights, the environments and all that is drawn.
        replay: For an off-policy agent. The default is `Replay()`.
        actors: How many actors collect on Ray, or an `Actors`. Without them this process collects.
        devices: How many local devices share each batch, or "all".
        dataset: A Minari dataset, its folder or its id, to learn from in place of acting. A step is then one update.
        run_dir: Where the configuration, metrics, checkpoints and policy go. Without it nothing is written.
        checkpoint_every: Steps between checkpoints. The default is about once a minute.
        resume: Continues the run in `run_dir`, or starts one. `steps` stays the total.
        start_from: A policy, policy file or run folder whose weights a new run starts with.
        triggers: Any of `Evaluate`, `Export` and `Every`.
        log_every: Steps between rows of metrics. The default is a hundredth of the run, and at most 10,000.
        progress: Shows progress and a summary on standard error.
    """
    started = time.perf_counter()
    triggers = checked(list(triggers) if isinstance(triggers, Iterable) else triggers, tuple[Trigger, ...], "triggers")
    if run_dir is None and (resume or checkpoint_every):
        raise BellmaxError(f"{'resume' if resume else 'checkpoint_every'} needs a run_dir.")
    if sum(isinstance(trigger, Evaluate) for trigger in triggers) > 1:
        raise BellmaxError("Two of Evaluate would log under one name. For a second score, call evaluate from Every.")
    plan = Experiment(
        agent=checked(agent, Agent, "agent").resolved(),
        env=env.source if isinstance(env, Envs) else None if env is None else Env.of(env),
        dataset=os.fspath(dataset) if isinstance(dataset, str | os.PathLike) else None if dataset is None else CODE,
        devices=devices,
        actors=actors if isinstance(actors, Actors) else Actors(actors) if actors else None,
        steps=steps,
        num_envs=num_envs,
        workers=workers,
        seed=seed,
        replay=replay_for(agent, replay),
        run_dir=run_dir,  # type: ignore[arg-type]
        start_from=None if isinstance(start_from, Policy) else start_from,  # type: ignore[arg-type]
        checkpoint_every=checkpoint_every,
        log_every=log_every,
        evaluate=next((trigger for trigger in triggers if isinstance(trigger, Evaluate)), None),
        export=next((trigger for trigger in triggers if isinstance(trigger, Export)), None),
    )
    sources.require_one(plan, env)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(RunFolder(plan.run_dir, resume)) if plan.run_dir else None
        envs, plan = stack.enter_context(sources.environments(plan, env))
        table = plan.to_table() if folder else {}
        if isinstance(start_from, Policy):
            table["start_from"] = CODE
        if any(trigger not in (plan.evaluate, plan.export) for trigger in triggers):
            table["triggers"] = CODE
        if folder and folder.has_progress:
            require_unchanged(folder.configuration, table)
        if start_from is not None and not isinstance(start_from, Policy):
            start_from = None if folder and folder.has_checkpoint else load_policy(start_from, network=agent.network)

        driver = stack.enter_context(sources.driver(plan, envs, dataset, start_from))
        run = Run(driver.learner, envs, folder)
        actions = [(trigger.every, stack.enter_context(trigger._open(run))) for trigger in triggers]
        loop = Loop(run, driver, actions, plan.steps, plan.log_every, plan.checkpoint_every)
        if folder:
            folder.restore(loop.parts)
            if run.steps < plan.steps:
                write_table(folder.configuration, table)

        with Signals() as signals, Display(_title(plan, envs, run.steps), plan.steps, progress) as display:
            loop.go(display, signals, started)
    signals.pass_on()
    return run


def _title(plan: Experiment, envs: Envs | None, steps: int) -> str:
    name = plan.dataset or (plan.env.name if plan.env else CODE)
    actors = f"{_counted(plan.actors.count, 'actor')} of " if plan.actors else ""
    parts = ["logged data" if plan.dataset else actors + _counted(plan.num_envs, "environment")]
    parts += [_counted(envs.workers, "worker")] if envs and envs.workers else []
    parts += [f"resuming at step {steps:,}"] if steps else []
    parts += [f"writing to {plan.run_dir}"] if plan.run_dir else []
    return f"{type(plan.agent).__name__}{'' if name == CODE else f' on {name}'}: {', '.join(parts)}"


def _counted(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

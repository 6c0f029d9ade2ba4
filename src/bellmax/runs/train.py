"""`train`, and the set-up of a run's environments, learner, triggers and checkpoints."""

import contextlib
import functools
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from bellmax.acting.episodes import COST
from bellmax.agents.base import Agent
from bellmax.compute.memory import keeping_freed_memory
from bellmax.distributed.config import Actors
from bellmax.envs.base import Envs
from bellmax.envs.make import opened
from bellmax.errors import BellmaxError
from bellmax.evaluation.judge import Judge, opponent_in, unused_seed
from bellmax.evaluation.report.page import Subject
from bellmax.evaluation.scores import against
from bellmax.evaluation.selection import BUDGET, BUDGET_BESIDE_A_BASELINE, MOST_ENVS, SELECTION_SEED, Selection
from bellmax.evaluation.start import Start
from bellmax.learning import warm_start
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.updates import model_shapes
from bellmax.policies import storage
from bellmax.policies.function import PolicyFunction
from bellmax.policies.policy import Policy, engine_of
from bellmax.replay.config import Replay
from bellmax.runs import sources
from bellmax.runs.best_episode import EpisodeKeeper
from bellmax.runs.display import Display
from bellmax.runs.ending import Ending
from bellmax.runs.evaluate import default_evaluation, rescored
from bellmax.runs.experiment import Experiment, baseline_in
from bellmax.runs.loop import Loop
from bellmax.runs.opponents import KeptOpponents
from bellmax.runs.run import Run
from bellmax.runs.saving import require_savable
from bellmax.runs.signals import Signals
from bellmax.runs.stored import StoredFile, texts_in
from bellmax.runs.supervisor import Supervisor
from bellmax.runs.triggers import Context, Trigger
from bellmax.runs.writer import RunWriter
from bellmax.settings import checked
from bellmax.settings.resolution import given_only, with_defaults
from bellmax.settings.schema import Default
from bellmax.settings.tags import CODE
from bellmax.storage.files import PathLike
from bellmax.storage.folder import RunFolder
from bellmax.tables.closing import ClosingEstimate
from bellmax.tables.data import LogData
from bellmax.tables.log import Log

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
    start_from: Any = None,
    imitation_steps: int | None = None,
    max_correction: float | Sequence[float] | None = None,
    baseline: Any = None,
    verdict: bool = True,
    triggers: Iterable[Trigger] = (),
    log_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains an agent. The same arguments give identical results, except for an off-policy agent with `actors`.

    Args:
        agent: The agent to train, such as `PPO()` or `DQN()`.
        env: Anything that `make_envs` takes, or its result. With a dataset it only serves to evaluate.
        steps: The number of real transitions over all environments. The run ends with the step of the batch that
            reaches it. Only a linear bandit on a `Log` can do without, since it reads each row once.
        num_envs: The environments of each actor. The default is 8 for an on-policy agent, and 1 for an off-policy one.
        workers: The processes that step the environments, as for `make_envs`. It never changes the result.
        seed: The seed of the initial weights, the environments and all random draws.
        replay: The replay settings of an off-policy agent. The default is `Replay()`.
        actors: How many actors collect on Ray, or an `Actors`. Without them this process collects.
        devices: How many local devices share each batch, or "all".
        dataset: A `Log`, or a Minari dataset or its folder or id, to learn from in place of acting.
            A step is then one update.
        run_dir: Where the configuration, metrics, checkpoints and policy go. Without it nothing is written.
        checkpoint_every: Steps between checkpoints. The default is about once a minute.
        resume: Continues the run in `run_dir`, or starts one. `steps` stays the total.
            A setting that you do not give takes the run's stored value.
        start_from: A rule that a new run imitates first and then improves on, which is also the default baseline.
            Or a policy, policy file or run folder whose weights it starts with.
        imitation_steps: The steps in which that rule acts. They count in `steps`. The default is a tenth of the run,
            more in a short one, and at most 20,000.
        max_correction: Makes the policy that rule plus a correction of at most this size, in the action's units.
            It is one number, or one for each number in the action. The policy then needs the rule to act.
        baseline: The rule or policy to beat, in any form that `evaluate` takes. Training does not use it.
        verdict: Ends the run by scoring its policy on new episodes, beside the baseline or else beside random and
            constant actions. That takes at most a tenth as many steps again, or half as many with a baseline.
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
        imitation_steps=imitation_steps,
        max_correction=max_correction,
        baseline=baseline,
        verdict=verdict,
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
        loop, run, display = _set_up(plan, writer, stack, progress)
        with Signals() as signals, display, keeping_freed_memory():
            loop.go(run, display, signals, started)
    signals.pass_on()
    return run


def _set_up(
    given: Experiment, writer: RunWriter | None, stack: contextlib.ExitStack, progress: bool
) -> tuple[Loop, Run, Display]:
    """Returns the loop, at its first step or newest checkpoint, with its view and display. `stack` closes them."""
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
    own = () if plan.evaluations or plan.dataset is not None else default_evaluation(envs, plan.agent, plan.steps)
    plan = with_defaults(plan, evaluate=own) if own else plan
    if writer and stored:
        plan.require_unchanged(stored, writer.folder.path)

    opponents = KeptOpponents(writer.folder if writer else None, is_resumed=bool(stored))
    plan = opponents.in_plan(plan)
    if envs is not None:
        stack.callback(setattr, envs, "source", envs.source)  # The batch may be the user's, so this is undone.
        envs.source = opponents.in_env(envs.source)
    has_steps_left = (int(Path(checkpoint.path).stem) if checkpoint else 0) < plan.steps
    # A run that an earlier release has finished stays as it is, unless it is given a baseline.
    is_judged = has_steps_left or "verdict" in stored or plan.baseline is not None
    start, judge = Start(is_trained=plan.start_from is not None), _judge_of(plan, source) if is_judged else None
    if judge and has_steps_left:
        judge.try_baseline(plan.steps)
    driver = stack.enter_context(sources.driver(plan, source, checkpoint or policy))
    context = Context(driver.learner.policy.function, envs, writer)
    counting = context._replace(count_steps=start.count) if own else context
    best = [
        rescored(each, stored, plan.agent, counting, is_default=bool(own))
        for each in plan.evaluations
        if stored and has_steps_left
    ]
    actions = [(trigger.every, stack.enter_context(trigger.opened(counting))) for trigger in plan.all_triggers]
    closing = None
    if isinstance(source.data, LogData):
        origin = functools.partial(_policy_to_start_from, plan)
        closing = ClosingEstimate(source.data, driver.learner, plan.seed, plan.devices, origin)
    supervisor = stack.enter_context(_supervisor_of(plan, envs, driver.learner))
    episodes = EpisodeKeeper(source.spec, is_on=plan.max_correction is None)
    ending = Ending(start, judge, closing, supervisor, episodes, writer.folder if writer else None)
    loop = Loop(plan.to_table(), driver, actions, ending, writer)
    if writer and checkpoint:
        writer.restore(checkpoint, loop.parts)
    if writer and driver.learner.steps < plan.steps:
        require_savable(plan, driver, writer.folder)
        opponents.save()
        writer.save_settings(plan.to_table(), list(filter(None, best)))
    elif writer and plan.baseline_name not in (None, baseline_in(stored)):
        writer.save_settings({**stored, plan.baseline_key: plan.baseline_name}, [])
    scores = {trigger.metric: trigger.name for trigger in plan.evaluations}
    scores |= {COST + key: key for key, _ in source.spec.constraints}
    subject = Subject(
        _subject(plan), baseline=plan.baseline, log=plan.dataset if isinstance(plan.dataset, Log) else None
    )
    run = Run(loop, subject._replace(env=envs.source, workers=_lone_worker(plan)) if envs else subject)
    return loop, run, Display(_title(plan, source, driver.learner.steps, kept), plan.steps, progress, scores)


@contextlib.contextmanager
def _supervisor_of(plan: Experiment, trained: Envs | None, learner: LearnerEngine) -> Iterator[Supervisor | None]:
    """Provides the supervisor, with its own copies of the environment, if the run needs one."""
    from_rule = plan.is_from_rule
    if trained is None or not (from_rule or learner.setup.spec.constraints):
        yield None
        return
    if trained.has_running_statistics:
        raise BellmaxError(
            "A run with constraints or from a rule scores its policies in new environments, which would lack the "
            "running statistics of a wrapper. Remove that wrapper, since agents normalize by themselves."
        )
    opponent = opponent_in(trained)
    count = min(plan.num_envs or 1, MOST_ENVS)
    with opened(against(trained.source, opponent), None, min(trained.workers, count), count, beside=trained) as envs:
        budget = BUDGET if plan.baseline is None else BUDGET_BESIDE_A_BASELINE
        selection = Selection(envs, SELECTION_SEED + plan.seed, opponent, budget, plan.steps, keeps_first=from_rule)
        yield Supervisor(learner, selection, plan.steps, from_rule, is_offline=plan.dataset is not None)


def _judge_of(plan: Experiment, source: sources.Source) -> Judge | None:
    """Returns the judge, if there is to be a verdict. On a log without an environment, the estimate takes its place."""
    if not plan.verdict or (isinstance(source.data, LogData) and source.envs is None):
        return None
    return Judge(source.envs, plan.baseline, plan.baseline_name, unused_seed(plan.to_table()), _lone_worker(plan))


def _lone_worker(plan: Experiment) -> int:
    """Returns the workers for a single environment, which gains no speed from one and may need it to be safe."""
    is_asked_for = plan.workers not in (0, "auto") or (plan.workers and plan.source and plan.source.has_own_timeout)
    return int(bool(is_asked_for and plan.source and plan.source.is_factory))


def _policy_to_start_from(plan: Experiment) -> PolicyFunction | None:
    if plan.start_from is None or plan.rule is not None:
        return None
    if isinstance(plan.start_from, Policy):
        return engine_of(plan.start_from).function
    path = checked(plan.start_from, Path, "start_from, unless it is a policy or a rule,")
    code_alone = given_only(plan.agent.network, {})  # Whether the rest fits shows once the agent has built its model.
    return storage.load(path, code_alone, lambda spec: type(model_shapes(plan.agent, spec)))


def _subject(plan: Experiment) -> str:
    return type(plan.agent).__name__ + ("" if plan.task_name == CODE else f" on {plan.task_name}")


def _title(plan: Experiment, source: sources.Source, steps: int, kept: list[str]) -> str:
    actors = f"{_counted(plan.actors.count, 'actor')} of " if plan.actors else ""
    parts = ["logged data" if plan.dataset is not None else actors + _counted(plan.num_envs, source.spec.task.noun)]
    parts += [_counted(source.envs.workers, "worker")] if source.envs and source.envs.workers else []
    parts += [f"resuming at step {steps:,}"] if steps else []
    parts += [f"writing to {plan.run_dir}"] if plan.run_dir else []
    title = f"{_subject(plan)}: {', '.join(parts)}"
    return f"{title}\nThe run keeps its own {', '.join(kept)}." if kept else title


def _counted(count: int | None, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

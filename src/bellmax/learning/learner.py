"""The public `Learner`."""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

from bellmax.agents.base import Agent, description
from bellmax.data.experience import Rollout
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning import warm_start
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.report import mean_of
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.sources import Server
from bellmax.policies.policy import Policy, engine_of
from bellmax.replay.config import Replay
from bellmax.settings import Count, Natural, checked
from bellmax.settings.schema import Period
from bellmax.settings.tables import differences
from bellmax.storage.checkpoints import Checkpoint, Checkpointed, CheckpointPart, Snapshot, restore_checkpoint
from bellmax.storage.files import PathLike


class ServedReplay(abc.ABC):
    """A public class whose objects a learner takes in place of a `Replay`."""

    @abc.abstractmethod
    def _server(self) -> Server: ...


class Logged(abc.ABC):
    """A public class whose objects a learner takes in place of a rollout."""

    @abc.abstractmethod
    def _rollouts(self, agent: Agent, spec: EnvSpec, row_counts: Any) -> Iterator[Rollout]: ...


class Learner(Checkpointed):
    """Learns from rollouts of any length, from any number of actors.

    Args:
        agent: The algorithm and its settings, such as `PPO()` or `DQN()`.
        spec: The environment's spec, from `envs.spec`.
        replay: The replay of an off-policy agent. The default is `Replay()`. It may also be a `ReplayClient`.
        seed: The seed for the initial weights and all sampling.
        steps: The number of steps in the run, which schedules span.
        start_from: A policy whose weights and normalizers take the place of fresh ones.
        devices: How many local devices share each batch, or "all".
    """

    def __init__(
        self,
        agent: Agent,
        spec: EnvSpec,
        *,
        replay: Replay | ServedReplay | None = None,
        seed: int = 0,
        steps: int | None = None,
        start_from: Policy | None = None,
        devices: int | Literal["all"] = 1,
    ) -> None:
        agent = checked(agent, Agent, "agent")
        spec = checked(spec, EnvSpec, "spec")
        if spec.constraints:
            raise BellmaxError(
                "A Learner cannot keep to constraints, since that takes evaluations of its policy. Use train, or keep "
                "the costs with Env(info=) for a method of your own."
            )
        source = None if start_from is None else engine_of(checked(start_from, Policy, "start_from")).function
        if source is not None:
            agent = warm_start.agent_from(source, agent)
        server = None
        if isinstance(replay, ServedReplay):
            server = replay._server()  # noqa: SLF001 (the facade hands over its engine)
            setup = _setup_on(server, agent, spec, warm=source is not None)
        else:
            replay = checked(replay, Replay | None, "replay")
            setup = Setup.chosen_for(final_agent(agent, spec), spec, replay and replay.without_hindsight("a Learner"))
        self._is_served = server is not None
        self._setup = setup if source is None else warm_start.setup_from(source, setup)
        self._engine_for = functools.partial(
            LearnerEngine,
            seed=checked(seed, Natural, "seed"),
            total=checked(steps, Count | None, "steps"),
            devices=devices,
            server=server,
        )
        self._engine = self._engine_for(self._setup)
        if source is not None:
            self._engine.start_from(source)

    @classmethod
    def from_checkpoint(cls, path: PathLike, agent: Agent, *, name: str = "learner", **options: Any) -> "Learner":
        """Returns the learner that `save_checkpoint` saved under this name. It takes the spec from the file.

        `options` are the other arguments of `Learner`.
        """
        with Checkpoint.read(path).part(name, LearnerEngine.kind) as snapshot:
            spec = EnvSpec.from_json(snapshot["spec"])
        learner = cls(agent, spec, **options)
        restore_checkpoint(path, **{name: learner})
        return learner

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now. Further learning does not change it."""
        return Policy(self._engine.policy)

    @property
    def collect_policy(self) -> Policy:
        """The exploring policy as it is now."""
        return Policy(self._engine.collect_policy)

    @property
    def steps(self) -> int:
        """The number of real transitions taken in so far."""
        return self._engine.steps

    def learn(self, rollout: Rollout | Logged) -> dict[str, float]:
        """Takes in a rollout or a `Log`, and does the updates that are due. Returns their number and mean metrics."""
        if not isinstance(rollout, Logged):
            return self._engine.learn(checked(rollout, Rollout, "rollout"))
        if not self._engine.setup.spec.is_logged and not self._is_served:
            self._make_room_for_logs()
        setup, counts = self._engine.setup, self._engine.state.statistics.preprocessor.row_counts
        pieces = rollout._rollouts(setup.agent, setup.spec, counts)  # noqa: SLF001 (the facade hands over its engine)
        return mean_of(list(map(self._engine.learn, pieces)))

    def _make_room_for_logs(self) -> None:
        """Moves the state to an engine whose steps also carry a log's weights and hashes."""
        setup, saved = self._engine.setup, self._engine.snapshot()
        engine = self._engine_for(dataclasses.replace(setup, spec=setup.spec.logged()))
        engine.restore(saved | {"state": engine.snapshot()["state"] | saved["state"]})
        self._engine = engine

    def update(self, count: int = 1) -> dict[str, float]:
        """Does `count` more updates from replay, without new experience. Returns their number and mean metrics."""
        return self._engine.learn_stored(checked(count, Period, "count"))

    def _part(self) -> CheckpointPart:
        return CheckpointPart(self._engine.kind, self._engine.snapshot, self._restore)

    def _restore(self, snapshot: Snapshot) -> None:
        """An engine's setup is fixed, so a checkpoint that was made with other defaults gets a new engine."""
        setup = self._setup.saved_in(snapshot)
        engine = self._engine if self._engine.is_set_up_like(snapshot) else self._engine_for(setup)
        engine.restore(snapshot)
        self._engine = engine


def _setup_on(server: Server, agent: Agent, spec: EnvSpec, warm: bool) -> Setup:
    """Takes the settings that the user left out from the server's agent, except those of a policy to start from."""
    server.setup.spec.require_same(spec, "the table's", "The learner's spec")
    theirs = description(server.setup.agent)
    if warm:
        own = description(final_agent(agent))
        from_policy = ("network", "normalize_observations", "normalize_rewards")
        theirs |= {name: own[name] for name in from_policy if name in own}
    agent = final_agent(agent, spec, theirs)
    if found := differences(theirs, description(agent)):
        raise BellmaxError(f"The table {server.name!r} was made for another agent: {'; '.join(found)}.")
    setup = Setup.chosen_for(agent, spec, server.setup.replay, served=True)
    reward = server.setup.normalization.reward if agent.normalize_rewards else None
    return dataclasses.replace(setup, normalization=dataclasses.replace(server.setup.normalization, reward=reward))

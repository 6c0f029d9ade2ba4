"""The learner's resolved configuration."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from bellmax import features
from bellmax.agents import catalog
from bellmax.agents.base import Agent, OffPolicyAgent, description, is_fixed_at
from bellmax.data.declarations import MASK_KEY
from bellmax.data.fields import DISCOUNT, StepField
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning.statistics import Normalization
from bellmax.learning.wrappers import Phase, RandomWarmUp, UpdateWrapper, WarmStart, WeightAveraging
from bellmax.networks.rules import ModelSpec, Rules, require_encoder_paths, with_rules
from bellmax.replay.config import Replay
from bellmax.settings import checked
from bellmax.settings.resolution import resolved, with_defaults, with_stored
from bellmax.settings.schema import from_table, hints
from bellmax.settings.tables import differences, to_table
from bellmax.settings.tags import is_code
from bellmax.storage.checkpoints import Snapshot

SomeAgent = TypeVar("SomeAgent", bound=Agent)
AVERAGING_UNDER_LIMITS = 0.05
"""Under limits, the greedy policy averages its weights over this share of the run. The noise of single updates would
otherwise move its costs by more than the margin that training leaves."""


@dataclass(frozen=True)
class Setup:
    agent: Agent
    spec: ModelSpec
    normalization: Normalization
    replay: Replay | None
    whole_windows: bool = False
    """Whether a window of replay must have all its rows, as in `Ring.whole`."""
    warm_start: WarmStart | None = None
    """How the policy from `start_from` is eased into learning, if it needs to be."""
    added: tuple[UpdateWrapper, ...] = ()
    """The wrappers that features have added."""
    phase_name: str | None = None
    """Whether the learner is "watching" the rewards or "exploring". It is None if it will never explore."""

    @classmethod
    def chosen_for(cls, agent: Agent, spec: EnvSpec, replay: Replay | None = None, served: bool = False) -> "Setup":
        """Chooses default rules for a `final_agent`. A `served` replay joins no arrays, since its clients see them."""
        catalog.require_fit(agent, spec)
        own = checked(agent.step_fields, tuple[StepField, ...], f"{type(agent).__name__}'s step_fields")
        spec = dataclasses.replace(spec, fields=spec.fields_of("environment")).with_fields(own)
        if taken := [each.name for each in own if each.is_info or each.name in (DISCOUNT, MASK_KEY, *spec.info)]:
            raise BellmaxError(f"The name {taken[0]!r} in step_fields is kept for the environment. Choose another.")
        require_encoder_paths(agent.encoder_rates, spec, "encoder_rates")
        ruled = with_rules(spec, agent.network, agent.needs_raw_features, joins=not served)
        setup = cls(agent, ruled, Normalization.chosen_for(agent, ruled), replay_for(agent, replay))
        return setup.in_phase("watching" if _may_explore(agent, setup.replay) else None)

    @property
    def phase(self) -> Phase | None:
        return None if self.phase_name is None else features.load(features.PHASES[self.phase_name])()

    def in_phase(self, name: str | None) -> "Setup":
        setup = dataclasses.replace(self, phase_name=name)
        old, new = (each.phase.step_fields if each.phase else () for each in (self, setup))
        fields = (*(field for field in self.spec.fields if field not in old), *new)
        return dataclasses.replace(setup, spec=dataclasses.replace(self.spec, fields=fields))

    def wrapped_in(self, wrapper: UpdateWrapper) -> "Setup":
        return dataclasses.replace(self, spec=self.spec.with_fields(wrapper.step_fields), added=(*self.added, wrapper))

    @property
    def wrappers(self) -> tuple[UpdateWrapper, ...]:
        """The wrappers around the agent's update, the innermost first."""
        start = self.warm_start
        wrappers = (*filter(None, [self.phase]), *self.added, start or RandomWarmUp())
        if (start and start.averaging) or not is_fixed_at(self.agent.weight_averaging, 0):
            return *wrappers, WeightAveraging(share_of_run=start.averaging if start else None)
        return (*wrappers, WeightAveraging(share_of_run=AVERAGING_UNDER_LIMITS)) if self.spec.constraints else wrappers

    @property
    def has_users_code(self) -> bool:
        return not catalog.is_built_in(self.agent) or is_code(to_table(self.agent))

    def description(self) -> dict[str, Any]:
        return {
            "agent": description(self.agent),
            "spec": self.spec.to_json(),
            "rules": to_table(self.spec.rules),
            "normalizers": to_table(self.normalization),
            "warm_start": to_table(self.warm_start),
            "phase": self.phase_name,
        }

    def saved_in(self, snapshot: Snapshot) -> "Setup":
        """Returns the setup of a saved learner. It refuses whatever the user gave that differs from it."""
        saved = EnvSpec.from_json(snapshot["spec"])
        own = self.spec.continuing(saved).logged(saved.is_logged)
        saved.require_same(own, "the saved one", "The environment", any_order=True)
        agent = with_stored(self.agent, snapshot["agent"])
        if found := differences(snapshot["agent"], description(agent)):
            raise BellmaxError(f"The learner is not set up like the saved one: {'; '.join(found)}.")
        spec = ModelSpec.ruled_by(from_table(Rules, snapshot["rules"]), own.ordered_like(saved))
        warm_start = checked(snapshot["warm_start"], WarmStart | None, "Its warm start")
        normalization = from_table(Normalization, snapshot["normalizers"])
        setup = dataclasses.replace(self, agent=agent, spec=spec, normalization=normalization, warm_start=warm_start)
        setup = setup.in_phase(snapshot["phase"])
        if self.replay is None or snapshot["replay"] is None:
            return setup
        stored = snapshot["replay"]["settings"]
        return dataclasses.replace(setup, replay=resolved(self.replay, stored), whole_windows=stored["whole"])


def _may_explore(agent: Agent, replay: Replay | None) -> bool:
    if "novelty_bonus" not in hints(type(agent)) or agent.offline:
        return False
    if agent.novelty_bonus is not None:
        return agent.novelty_bonus > 0
    # Hindsight makes rewards common, and without normalized rewards the bonus has no unit.
    return bool(agent.normalize_rewards and agent.gamma) and not (replay and replay.hindsight)


def final_agent(agent: SomeAgent, spec: EnvSpec | None = None, stored: Mapping[str, Any] = {}) -> SomeAgent:
    """Resolves an agent's settings from those of the user, a stored run and the task."""
    return resolved(agent, stored, for_task=spec.task.defaults_for(agent, spec) if spec else {})


def replay_for(agent: Agent, replay: Replay | None) -> Replay | None:
    if agent.default_capacity and not (replay and replay.capacity):
        return with_defaults(replay or Replay(), capacity=agent.default_capacity)
    if isinstance(agent, OffPolicyAgent):
        return replay or Replay()
    if replay is not None:
        raise BellmaxError(f"{type(agent).__name__} is on-policy and has no replay. Leave it out, or use SAC or DQN.")
    return None

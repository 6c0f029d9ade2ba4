"""The settings of a `ReplayServer`, which describes them."""

import dataclasses
from pathlib import Path

from bellmax.agents.base import OffPolicyAgent
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning.setup import Setup
from bellmax.learning.statistics import Normalization
from bellmax.replay.config import Replay
from bellmax.settings import Count, Natural, NonNegative, Positive, Settings
from bellmax.settings.given import continuing, with_defaults
from bellmax.settings.schema import from_table
from bellmax.settings.tables import differences
from bellmax.storage.checkpoints import Snapshot


class Terms(Settings):
    name: str
    spec: EnvSpec
    agent: OffPolicyAgent | None
    replay: Replay | None
    length: Count
    queue: Count | None
    min_size: Natural | None
    samples_per_insert: NonNegative | None
    slack: Natural
    checkpoint: Path | None
    checkpoint_seconds: Positive
    normalization: Normalization | None = None
    """None is today's choice."""
    whole_windows: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.replay:
            self.replay.without_hindsight("a ReplayServer")

    def setup(self) -> Setup | None:
        """That of the learner which the table is made for."""
        if self.agent is None:
            return None
        setup = Setup.chosen_for(self.agent, self.spec, self.replay, served=True)
        normalization = self.normalization or setup.normalization
        return dataclasses.replace(setup, normalization=normalization, whole_windows=self.whole_windows)

    def continuing(self, snapshot: Snapshot) -> "Terms":
        """Those of a saved table, wherever the user gave nothing else."""
        EnvSpec.from_json(snapshot["spec"]).require_same(self.spec, "the saved one", "The spec")
        if (snapshot["replay"] is None) != (self.replay is None):
            raise BellmaxError("One of them is a queue, and the other is not.")
        if self.replay is None:
            return self
        stored = snapshot["replay"]["settings"]
        terms = with_defaults(self, replay=self.replay.continuing(stored), whole_windows=stored["whole"])
        if self.agent is None or snapshot["agent"] is None:
            return continuing(terms, {"length": stored["length"]} if self.agent is None else {})
        # An agent that only learns differently may take over a table. One that measures differently may not.
        agent = continuing(self.agent.resolved(), snapshot["agent"])
        normalization = from_table(Normalization, snapshot["normalizers"])
        wanted = Setup.chosen_for(agent, self.spec, self.replay, served=True).normalization
        measured = self._measured(normalization, snapshot["agent"].get("fit_gamma", False))
        if found := differences(measured, self._measured(wanted, agent.fit_gamma)):
            raise BellmaxError(f"It was made for another agent: {'; '.join(found)}.")
        return with_defaults(terms, agent=agent, normalization=normalization)

    def resolved(self) -> "Terms":
        """With the limiter's defaults, which follow from the agent."""
        agent = None if self.agent is None else self.agent.resolved()
        defaults = {
            "min_size": 0 if agent is None else agent.warmup_steps,
            "samples_per_insert": 0 if agent is None else agent.updates_per_step * agent.batch_shape.sequences,
        }
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return with_defaults(self, agent=agent, **unset)

    def _measured(self, normalization: Normalization, fit_gamma: bool | None) -> dict[str, bool]:
        """Whether integers are normalized is a rule, and no setting."""
        leaves = zip(self.spec.observation.leaves, normalization.observation, strict=True)
        floats = any(normalizer for leaf, normalizer in leaves if leaf.storage.kind == "f")
        return {
            "normalize_observations": floats,
            "normalize_rewards": bool(normalization.reward),
            "fit_gamma": bool(fit_gamma),
        }

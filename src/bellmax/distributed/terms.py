"""The settings of a `ReplayServer`, which describes them."""

import dataclasses
from pathlib import Path
from typing import Any

from bellmax.agents.base import OffPolicyAgent
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError
from bellmax.learning.setup import Setup
from bellmax.learning.statistics import Normalization
from bellmax.replay.config import Replay
from bellmax.settings import Count, Natural, NonNegative, Positive, Settings
from bellmax.settings.resolution import resolved, with_defaults, with_stored
from bellmax.settings.schema import from_table
from bellmax.settings.tables import differences
from bellmax.storage.checkpoints import Snapshot


class ServerSettings(Settings):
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

    def saved_in(self, snapshot: Snapshot) -> "ServerSettings":
        """Returns the settings of a saved table, wherever the user gave nothing else."""
        EnvSpec.from_json(snapshot["spec"]).require_same(self.spec, "the saved one", "The spec")
        if (snapshot["replay"] is None) != (self.replay is None):
            raise BellmaxError("One of them is a queue, and the other is not.")
        if self.replay is None:
            return self
        stored = snapshot["replay"]["settings"]
        terms = with_defaults(self, replay=resolved(self.replay, stored), whole_windows=stored["whole"])
        if self.agent is None or snapshot["agent"] is None:
            return with_stored(terms, {"length": stored["length"]} if self.agent is None else {})
        # An agent that only learns differently may take over a table. One that measures differently may not.
        agent = with_stored(self.agent, snapshot["agent"])
        normalization = from_table(Normalization, snapshot["normalizers"])
        wanted = Setup.chosen_for(agent, self.spec, self.replay, served=True).normalization
        measured = self._measured(normalization, snapshot["agent"].get("fit_gamma", False))
        if found := differences(measured, self._measured(wanted, agent.fit_gamma)):
            raise BellmaxError(f"It was made for another agent: {'; '.join(found)}.")
        return with_defaults(terms, agent=agent, normalization=normalization)

    def derived_defaults(self) -> dict[str, Any]:
        if (agent := self.agent) is None:
            return {"min_size": 0, "samples_per_insert": 0}
        windows = agent.updates_per_step * agent.batch_shape.sequences
        return {"min_size": agent.warmup_steps, "samples_per_insert": windows}

    def _measured(self, normalization: Normalization, fit_gamma: bool | None) -> dict[str, bool]:
        """Whether integers are normalized is a rule, and no setting."""
        leaves = zip(self.spec.observation.leaves, normalization.observation, strict=True)
        floats = any(normalizer for leaf, normalizer in leaves if leaf.storage.kind == "f")
        return {
            "normalize_observations": floats,
            "normalize_rewards": bool(normalization.reward),
            "fit_gamma": bool(fit_gamma),
        }

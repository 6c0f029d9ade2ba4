"""Compares a run's last policy with the one that it had at step 0."""

from collections.abc import Iterator

import numpy as np

from bellmax.envs.make import opened
from bellmax.envs.source import Env
from bellmax.evaluation.scores import DEFAULT_SEED, played
from bellmax.policies.engine import PolicyEngine
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.folder import Row
from bellmax.storage.names import checksum_of

SHARE = 0.25
"""The share of a run's steps that each of the two policies may spend on being scored."""
MOST_EPISODES = 50


class Start:
    """Records a checksum of a run's first policy and, given an `env`, its score.

    Training episodes cannot show whether a policy that was already good has improved, since their return rises as
    exploration fades. So the first and the last greedy policy play the same episodes, in a fresh environment.
    """

    kind = "start"

    def __init__(self, env: Env | None, steps: int) -> None:
        self._env = env
        self._budget = int(SHARE * steps)
        self._checksum: int | None = None
        self._returns: list[float] = []

    def record(self, policy: PolicyEngine) -> None:
        self._checksum = checksum_of(policy.function.model)
        self._returns = list(self._played(policy, MOST_EPISODES))

    def compared_with(self, policy: PolicyEngine) -> Row:
        """Returns the metrics of the comparison, which go into the run's last row."""
        if checksum_of(policy.function.model) == self._checksum:
            return {"policy_unchanged": 1.0}
        final = np.array(list(self._played(policy, len(self._returns))))
        if not len(final):
            return {}
        first = np.array(self._returns[: len(final)])
        scores = {"first_policy_return": first.mean(), "last_policy_return": final.mean()}
        scores |= {"gain_deviation": (final - first).std(), "compared_episodes": len(final)}
        return {name: float(value) for name, value in scores.items()}

    def _played(self, policy: PolicyEngine, episodes: int) -> Iterator[float]:
        """Yields the returns of as many of the episodes as end within the budget."""
        if self._env is None or not episodes:
            return
        left = self._budget
        with opened(self._env, None, int(self._env.has_own_timeout), default_count=1) as envs:
            for episode in range(episodes):
                if left <= 0:
                    return
                result = played(policy, envs, 1, DEFAULT_SEED + episode, max_episode_steps=left)
                left -= int(result.lengths[0])
                if left > 0:
                    yield float(result.returns[0])

    def snapshot(self) -> Snapshot:
        return {"checksum": self._checksum, "returns": self._returns}

    def restore(self, snapshot: Snapshot) -> None:
        self._checksum = snapshot["checksum"]
        self._returns = snapshot["returns"]

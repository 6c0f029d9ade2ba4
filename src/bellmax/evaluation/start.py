"""What a run keeps from its start for its verdict."""

import numpy as np

from bellmax.policies.engine import PolicyEngine
from bellmax.storage.checkpoints import Snapshot
from bellmax.storage.folder import Row
from bellmax.storage.names import checksum_of, fill, named_arrays


class Start:
    """Holds the policy of step 0, and counts the steps that Bellmax has spent on evaluation since.

    Training episodes cannot show whether the greedy policy has improved, since their return rises as exploration
    fades. A fresh policy with only discrete actions is not kept: its greedy action is arbitrary, and random play
    takes its place.
    """

    kind = "start"

    def __init__(self, is_trained: bool) -> None:
        self._is_trained = is_trained
        self._checksum: int | None = None
        self._arrays: dict[str, np.ndarray] | None = None
        self.evaluation_steps = 0

    def record(self, policy: PolicyEngine) -> None:
        function = policy.function.without_critic()
        self._checksum = checksum_of(function.model)
        self._arrays = named_arrays(function) if self._is_trained or function.model.spec.layout.amounts else None

    def count(self, steps: int) -> None:
        self.evaluation_steps += steps

    def first_policy(self, like: PolicyEngine) -> PolicyEngine | None:
        return PolicyEngine.of(fill(like.function.without_critic(), self._arrays)) if self._arrays else None

    def compared_with(self, policy: PolicyEngine) -> Row:
        """Returns the metric for the run's last row that says if the weights never changed."""
        return {"policy_unchanged": 1.0} if checksum_of(policy.function.model) == self._checksum else {}

    def snapshot(self) -> Snapshot:
        return {"checksum": self._checksum, "policy": self._arrays, "evaluation_steps": self.evaluation_steps}

    def restore(self, snapshot: Snapshot) -> None:
        self._checksum = snapshot["checksum"]
        self._arrays = snapshot["policy"]
        self.evaluation_steps += snapshot["evaluation_steps"]  # The best policy may have been scored again already.

"""A run as triggers and the caller of `train` see it."""

from pathlib import Path

from bellmax.envs.base import Envs
from bellmax.learning.learner import Learner
from bellmax.policies.policy import Policy
from bellmax.runs.folder import RunFolder
from bellmax.runs.metrics import Meter


class Run:
    """What `train` returns, and what a trigger is called with along the way."""

    def __init__(self, learner: Learner, envs: Envs | None, folder: RunFolder | None) -> None:
        self._learner, self._envs, self._meter, self._folder = learner, envs, Meter(), folder
        self._stopping = False
        self._seconds: dict[str, float] = {}
        """What the time went to, once the run has ended."""

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now."""
        return self._learner.policy

    @property
    def steps(self) -> int:
        """The real transitions so far, over all environments."""
        return self._learner.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The last logged value of each metric."""
        return dict(self._meter.latest)

    @property
    def run_dir(self) -> Path | None:
        return self._folder.path if self._folder else None

    def stop(self) -> None:
        """Saves and returns after this round. Resuming the run later goes on toward its steps."""
        self._stopping = True

    def __repr__(self) -> str:
        return f"Run(steps={self.steps}, run_dir={self.run_dir})"

"""A run as triggers and the caller of `train` see it."""

from pathlib import Path

from bellmax.envs.attributes import Steerable
from bellmax.evaluation.findings import findings
from bellmax.policies.policy import Policy
from bellmax.runs.loop import Loop


class Run:
    """What `train` returns, and what a trigger is called with along the way."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def policy(self) -> Policy:
        """The greedy policy as it is now."""
        return Policy(self._loop.learner.policy)

    @property
    def steps(self) -> int:
        """The real transitions so far, over all environments."""
        return self._loop.learner.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The newest value of each metric. A trigger sees this round's, and those of the triggers before it."""
        return self._loop.metrics

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows logged so far, oldest first, with those from before a resume."""
        return [dict(row) for row in self._loop.rows]

    @property
    def envs(self) -> Steerable:
        """The training environments, wherever they run, for their `set_attr` and `call`."""
        return self._loop.envs

    @property
    def findings(self) -> list[str]:
        """What has gone wrong so far, each in plain words with one thing to try. A healthy run has none."""
        return list(map(str, findings(self._loop.evidence())))

    @property
    def run_dir(self) -> Path | None:
        return self._loop.run_dir

    def stop(self, reason: str | None = None) -> None:
        """Saves and returns after this round, with `reason` in the summary. Resuming goes on toward the steps."""
        self._loop.stop(reason)

    def __repr__(self) -> str:
        return f"Run(steps={self.steps}, run_dir={self.run_dir})"

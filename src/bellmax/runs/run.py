"""The view of a run that triggers and the caller of `train` get."""

from pathlib import Path

from bellmax.envs.attributes import Steerable
from bellmax.errors import BellmaxError
from bellmax.evaluation.findings import findings
from bellmax.policies.policy import Policy
from bellmax.runs.loop import Loop
from bellmax.tables.estimation import Estimate


class Run:
    """A training run. `train` returns it, and triggers are called with it along the way."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop

    @property
    def policy(self) -> Policy:
        """The current greedy policy."""
        return Policy(self._loop.learner.policy)

    @property
    def steps(self) -> int:
        """The number of real transitions so far, over all environments."""
        return self._loop.learner.steps

    @property
    def metrics(self) -> dict[str, float]:
        """The newest value of each metric. A trigger sees this round's, and those of the triggers before it."""
        return self._loop.metrics

    @property
    def history(self) -> list[dict[str, float]]:
        """The rows logged so far, oldest first, including those from before a resume."""
        return [dict(row) for row in self._loop.rows]

    @property
    def envs(self) -> Steerable:
        """The training environments, wherever they run. They offer `set_attr` and `call`."""
        if self._loop.envs is None:
            raise BellmaxError("A run that learns from a dataset steps no environments.")
        return self._loop.envs

    @property
    def findings(self) -> list[str]:
        """The problems found so far, each in plain words with one thing to try. A healthy run has none."""
        return list(map(str, findings(self._loop.evidence())))

    @property
    def estimate(self) -> Estimate | None:
        """After a run on a `Log`, what its policy would have earned on rows that it had not learned from."""
        return self._loop.estimate and self._loop.estimate.policy

    @property
    def run_dir(self) -> Path | None:
        return self._loop.folder.path if self._loop.folder else None

    def stop(self, reason: str | None = None) -> None:
        """Saves and ends the run after this round, with `reason` in the summary. It can be resumed afterwards."""
        self._loop.stop(reason)

    def __repr__(self) -> str:
        return f"Run(steps={self.steps}, run_dir={self.run_dir})"

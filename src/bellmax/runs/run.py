"""The view of a run that triggers and the caller of `train` get."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.envs.attributes import Steerable
from bellmax.errors import BellmaxError
from bellmax.evaluation import limits
from bellmax.evaluation.comparisons import Comparison
from bellmax.evaluation.findings import findings
from bellmax.evaluation.report.page import Subject, write_report
from bellmax.policies.policy import Policy, policy_of
from bellmax.runs.best_episode import BestEpisode
from bellmax.runs.loop import Loop
from bellmax.settings import checked
from bellmax.storage.files import PathLike
from bellmax.tables.estimation import Estimate


class Run:
    """A training run. `train` returns it, and triggers are called with it along the way."""

    def __init__(self, loop: Loop, subject: Subject) -> None:
        self._loop = loop
        self._subject = subject

    @property
    def policy(self) -> Policy:
        """The policy that the run delivers, and inside a trigger the current greedy one.

        A run with limits, or one that started from a rule, delivers the best policy that met the limits in evaluation.
        Any other delivers its last.
        """
        return policy_of(self._loop.policy)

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
    def comparison(self) -> Comparison | None:
        """How the delivered policy fared on new episodes, or None before the end and where the run cannot tell.

        Its names are "policy" and "baseline". Without a baseline, "random", "constant" and "start", which is the
        policy at step 0, take its place as far as the steps for evaluation allow.
        """
        return self._loop.ending.verdict.comparison

    @property
    def verdict(self) -> str | None:
        """The verdict on the delivered policy in plain words, or None before the end and with `verdict=False`."""
        evidence = self._loop.evidence()
        return " ".join(evidence.verdict.for_its_user(self.run_dir, evidence.settings)) or None

    @property
    def meets_limits(self) -> bool | None:
        """Whether evaluation has shown the delivered policy to meet all limits, or None while it has yet to."""
        evidence = self._loop.evidence()
        if evidence.constraints and evidence.delivery is None:
            return None
        return not any(check(evidence) for check in limits.FAILURES)

    @property
    def evaluation_steps(self) -> int:
        """The steps that Bellmax itself has spent on evaluation. Neither they nor your triggers' count in `steps`."""
        ending = self._loop.ending
        return ending.verdict.evaluation_steps or ending.evaluation_steps

    @property
    def estimate(self) -> Estimate | None:
        """After a run on a `Log`, what its policy would have earned on rows that it had not learned from."""
        return self._loop.ending.estimate and self._loop.ending.estimate.policy

    @property
    def best_episode(self) -> BestEpisode | None:
        """After a run on one fixed instance without random steps, the best episode that training saw."""
        return self._loop.ending.best_episode

    @property
    def run_dir(self) -> Path | None:
        return self._loop.folder.path if self._loop.folder else None

    def report(self, path: PathLike, *, episodes: int | None = None, vary: Mapping[str, Any] | None = None) -> None:
        """Writes the HTML file that `bellmax report` writes. It needs the `plot` extra.

        Args:
            path: The file to write.
            episodes: The episodes to compare on. The default is 50, or as many as the run's verdict had.
            vary: Lists of values for arguments of the environment, as for `compare`.
        """
        subject = self._subject._replace(policy=self._loop.policy)
        write_report(checked(path, Path, "path"), subject, self._loop.evidence(), episodes, vary or {})

    def stop(self, reason: str | None = None) -> None:
        """Saves and ends the run after this round, with `reason` in the summary. It can be resumed afterwards."""
        self._loop.stop(reason)

    def __repr__(self) -> str:
        return f"Run(steps={self.steps}, run_dir={self.run_dir})"

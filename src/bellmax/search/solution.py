"""The result of `solve`."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Solution:
    """The best actions that a search found for one episode. Its numbers come from playing them in a new environment."""

    actions: list[Any] = field(repr=False)
    """The action for each step, as the environment takes it."""
    episode_return: float
    policy_return: float
    """The return of the policy or rule alone, without search."""
    costs: dict[str, float]
    """For each key that has a limit, the sum of `info[key]` over the episode."""
    meets_limits: bool
    """Whether the episode meets all limits. If none that was found does, this one is the nearest to them."""
    steps: int
    """The simulator steps that the search took, replays included."""
    seconds: float
    simulator_share: float
    """The share of those seconds that went to stepping and copying the environment."""
    is_interrupted: bool
    """Whether Ctrl-C ended the search before its budget was spent."""

    def __str__(self) -> str:
        costs = "".join(f" Its {key} adds up to {total:,.6g}." for key, total in self.costs.items())
        limits = "" if self.meets_limits else " No episode that was found meets the limits, and this is the nearest."
        return (
            f"The best episode found has {len(self.actions):,} steps and a return of {self.episode_return:,.6g}, "
            f"against {self.policy_return:,.6g} without search.{costs}{limits} The search "
            f"{'was stopped after' if self.is_interrupted else 'took'} {self.steps:,} simulator steps and "
            f"{self.seconds:,.1f} s, of which the simulator took {self.simulator_share:.0%}."
        )

"""The verdict on the policy that a run delivers, as data and in words."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bellmax.envs.rules import RANDOM
from bellmax.errors import shell_word
from bellmax.evaluation.comparisons import ALL_ALIKE, COMPARED_EPISODES, HOPELESS, Comparison, counted
from bellmax.evaluation.costs import cost_in_words
from bellmax.evaluation.scores import evaluation_from_json, evaluation_to_json
from bellmax.games import outcomes
from bellmax.maths.intervals import Interval
from bellmax.settings.tags import CODE

POLICY, BASELINE, START, CONSTANT = "policy", "baseline", "start", "constant"
"""These are the names in a run's comparison, beside "random"."""


@dataclass(frozen=True)
class Verdict:
    """How a run's last policy fared on episodes that played no part in training or in choosing it."""

    comparison: Comparison | None = None
    evaluation_steps: int = 0
    """The simulator steps that Bellmax spent on evaluation of its own, which `steps` does not count."""
    obstacle: str | None = None
    """The reason why there is no comparison, as a sentence."""
    has_endless_episodes: bool = False
    baseline: str | None = None
    """The baseline's name in the run's configuration."""
    baseline_uses: tuple[str, ...] = ()
    """Which of "info", "env" and "state" the baseline has beside the observation."""
    constant: str | None = None
    """The best constant action that was found."""
    acts_like: tuple[str, ...] = ()
    """The rivals among `START` and `CONSTANT` whose actions the policy's hardly differ from."""

    @property
    def rivals(self) -> list[str]:
        return [name for name in self.comparison.evaluations if name != POLICY] if self.comparison else []

    @property
    def main_rival(self) -> str | None:
        return next((name for name in (BASELINE, RANDOM) if name in self.rivals), None)

    @property
    def words(self) -> dict[str, str]:
        """The words for each name in the comparison."""
        own = {POLICY: "the policy", BASELINE: "the baseline", START: "the policy at step 0"}
        return own | {RANDOM: "random play", CONSTANT: f"the constant action {self.constant}"}

    def outcome(self, rival: str) -> str | None:
        return self.comparison.outcome(POLICY, rival) if self.comparison and rival in self.rivals else None

    def exceeds_limits(self, name: str) -> bool:
        result = self.comparison.evaluations.get(name) if self.comparison else None
        return bool(result and result.exceeded)

    def loses_fairly_to(self, rival: str) -> bool:
        """Whether the policy loses to a rival that keeps to the limits."""
        return self.outcome(rival) == "loses" and not self.exceeds_limits(rival)

    def lead_over(self, rival: str) -> Interval | None:
        return self.comparison.difference(POLICY, rival) if self.comparison and rival in self.rivals else None

    def score_of(self, name: str) -> float | None:
        returns = self.comparison.returns.get(name) if self.comparison else None
        return None if returns is None else float(returns.mean())

    def against(self, rival: str) -> str:
        assert self.comparison is not None
        return self.comparison.verdict(POLICY, rival, self.words)

    def in_words(self) -> Iterator[str]:
        if (comparison := self.comparison) is None:
            yield from [f"The run cannot tell how good its policy is. {self.obstacle}"] if self.obstacle else []
            return
        table = comparison.evaluations[POLICY].outcomes
        count, games = len(comparison.seeds), f" Against its opponent, {outcomes.in_words(table)}." * bool(table)
        yield f"On {counted(count, 'new ')}, the policy scores {comparison.mean(POLICY)}.{games}"
        for name, result in comparison.evaluations.items():
            keys = result.constraints if name in (POLICY, BASELINE) else result.exceeded
            yield from (f"Under {self.words[name]}, {cost_in_words(result, key)}." for key in keys)
        for rival in self.rivals:
            name = self.words[rival] + ", the best that was tried," * (rival == CONSTANT)
            yield f"{name[0].upper()}{name[1:]} scores {comparison.mean(rival)}. {self.against(rival)}"
        yield from [ALL_ALIKE] * comparison.is_deterministic
        if not self.rivals:
            yield "The run cannot tell if that is good, because it had no steps left to compare it with anything."

    def for_its_user(self, folder: Path | None, settings: Mapping[str, Any]) -> Iterator[str]:
        """Yields the verdict in words and, where it cannot tell, the command that can."""
        yield from self.in_words()
        main, episodes = self.main_rival, float(COMPARED_EPISODES)
        if self.comparison and main:
            episodes = self.comparison.episodes_needed(POLICY, main) if self.outcome(main) == "undecided" else math.inf
        if episodes > HOPELESS or not (self.obstacle or self.comparison) or (self.rivals and not main):
            return
        env, rival = settings.get("env"), self.baseline or RANDOM
        made = env["make"] if isinstance(env, Mapping) else None
        if folder and CODE not in (made, rival):
            flags = f"--episodes {episodes:.0f}" + " --env ENV" * (made is None)
            flags += " --max-episode-steps 1000" * self.has_endless_episodes
            yield f"To find out, run: bellmax compare {shell_word(folder)} {shell_word(rival)} {flags}"
        else:
            other = '"baseline": baseline' if self.baseline else '"random": "random"'
            options = f"episodes={episodes:.0f}" + ", max_episode_steps=1000" * self.has_endless_episodes
            yield f'To find out, run: print(bellmax.compare({{"policy": run.policy, {other}}}, env, {options}))'

    def to_json(self) -> dict[str, Any]:
        evaluations = self.comparison.evaluations if self.comparison else {}
        plain = {name: evaluation_to_json(each) for name, each in evaluations.items()}
        return vars(self) | {"comparison": plain}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Verdict":
        evaluations = {name: evaluation_from_json(each) for name, each in data["comparison"].items()}
        fields: dict[str, Any] = {each.name: data[each.name] for each in dataclasses.fields(cls)}
        lists = {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
        fields |= lists | {"comparison": Comparison(evaluations) if evaluations else None}
        return cls(**fields)

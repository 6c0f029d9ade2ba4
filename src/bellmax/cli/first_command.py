"""The command that `bellmax check` advises trying first, and the reason for it."""

from collections.abc import Iterator, Sequence

import numpy as np

from bellmax.agents.dqn import DQN
from bellmax.agents.neural_bandit import NeuralBandit
from bellmax.data.specs import EnvSpec
from bellmax.errors import shell_word
from bellmax.maths.intervals import in_digits

FAST = 1_000
"""From this many steps a second, the further steps that PPO needs cost less time than an off-policy agent's updates."""
SLOW = 30
"""Below this many steps a second, a step takes longer than all the updates of a preset for slow simulators."""
EPISODES = 300
"""A first run should see about this many episodes, which also gives its verdict enough."""
PATIENCE = 3_600
"""The seconds that a slow simulator may take in a first run."""


def advice(
    env_words: Sequence[str], spec: EnvSpec, rate: float | None, length: float | None, is_game: bool
) -> Iterator[str]:
    """Yields the command and its reason. `rate` is None if the environment is compiled, and `length` if unknown."""
    wanted = EPISODES * (length or 0)
    is_discrete = not spec.layout.amounts and DQN().objection(spec) is None
    if length == 1 and not is_game and NeuralBandit().objection(spec) is None:
        agent, steps = "neuralbandit", 20_000.0
        reason = (
            "Every episode is one choice, so nothing has to be planned, and a bandit learns that in the fewest steps."
        )
    elif rate is None:
        agent, steps = "ppo --num-envs 64", 1e6
        reason = "Steps of a compiled environment cost almost nothing, and PPO learns from many of them soonest."
    elif is_game or rate >= FAST:
        agent, steps = "ppo", float(np.clip(wanted, 2e5, 1e6))
        reason = (
            "PPO can learn a mixed strategy, which many games need."
            if is_game
            else f"At {in_digits(rate, 2)} steps a second, steps are cheap, and PPO takes the least time."
        )
    elif rate < SLOW:
        name = "dqn" if is_discrete else "sac"
        agent, steps = f"{name} --preset {name}-slow-simulator", float(np.clip(wanted, 1e4, 5e4))
        reason = (
            f"At {in_digits(rate, 2)} steps a second, steps are very costly, and this preset spends computing time to "
            "need fewer of them."
        )
    else:
        agent, steps = "dqn" if is_discrete else "sac", float(np.clip(wanted, 2e4, 1e5))
        reason = f"At {in_digits(rate, 2)} steps a second, steps are costly, and {agent.upper()} needs fewer than PPO."
    steps = float(f"{min(steps, max(PATIENCE * (rate or np.inf), 2_000)):.1g}")
    name, *flags = agent.split()
    yield " ".join(["bellmax train", name, *map(quoted, env_words), *flags, f"--steps {steps:.0f}"])
    yield reason + (f" The simulator will take about {_duration(steps / rate)} on one core." if rate else "")
    yield "Add --baseline module:function with the rule that you use today, and the run will say if it beats that."


def quoted(word: str) -> str:
    """Quotes a word for the shell. A leading dash belongs to a flag or a number here, and not to a path."""
    rest = word.lstrip("-")
    return word[: len(word) - len(rest)] + shell_word(rest)


def _duration(seconds: float) -> str:
    size, unit = (3600, "hours") if seconds > 7200 else (60, "minutes") if seconds > 120 else (1, "seconds")
    return f"{max(seconds / size, 2):,.0f} {unit}"

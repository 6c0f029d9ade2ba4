"""Tuned settings. Each preset is an ordinary configuration file, named AGENT-ENV."""

from pathlib import Path
from typing import Any

from bellmax.errors import BellmaxError, suggest
from bellmax.runs.experiment import Experiment
from bellmax.settings.tables import spelt_out
from bellmax.storage.folder import read_table

FOLDER = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.toml"))


def matching(agent: str, env: str) -> str | None:
    """Returns the name of the preset for this environment, or else for its suite."""
    candidates = (f"{agent.lower()}-{part}" for part in (env.replace("/", "-"), env.partition("/")[0]))
    return next((name for name in candidates if name in names()), None)


def table(name: str) -> dict[str, Any]:
    if name not in names():
        raise BellmaxError(f"There is no preset {name!r}. {suggest(name, names())}")
    return spelt_out(read_table(FOLDER / f"{name}.toml"))


def preset(name: str, /, **changes: Any) -> dict[str, Any]:
    """Returns a preset as arguments for `train`: `train(**preset("ppo-2017", env="Hopper-v5"), seed=1)`.

    Args:
        name: The preset's name, such as "dqn-textbook".
        changes: Settings of the run or of its agent, as a configuration file would give them.
    """
    own = table(name)
    arguments = Experiment.from_table(changes, preset=own, needs_task=False).arguments()
    return {key: value for key, value in arguments.items() if key in own | changes or (key == "triggers" and value)}

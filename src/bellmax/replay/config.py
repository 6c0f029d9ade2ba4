"""What the user says about replay."""

from typing import Annotated, Any

from bellmax.errors import BellmaxError
from bellmax.maths.schedules import Schedule
from bellmax.settings import NonNegative, Settings, Share
from bellmax.settings.schema import at_most

MAX_CAPACITY = 2**29
DEFAULT_CAPACITY = 1_000_000
DEFAULT_BYTES = 2**31

Capacity = Annotated[int, at_most(MAX_CAPACITY, least=2)]


class Replay(Settings):
    """How an off-policy agent's experience is kept and drawn. Priorities follow Schaul et al. (2016)."""

    capacity: Capacity | None = None
    """Rows over all environments. None is a million, or as many as fit in 2 GiB."""
    prioritized: bool = False
    """Draws in proportion to the last error, to the power `exponent`."""
    exponent: NonNegative = 0.6
    """From 0, which draws uniformly, upward."""
    correction: Share | Schedule = Schedule(start=0.4, end=1.0)
    """The exponent of the importance weights; 1 removes all the bias of drawing by priority."""
    max_share: Share = 0.9
    """A sequence's priority is this share of its largest error, and the rest of its mean one."""
    hindsight: bool = False
    """Also stores each episode with goals that it reached later on, by the environment's compute_reward."""
    hindsight_goals: Annotated[int, at_most(1_024)] = 4
    """With how many such goals each step is stored."""
    host: bool = False
    """Keeps replay in the host's memory rather than the accelerator's, and sends only what is drawn."""

    def without_hindsight(self, user: str) -> "Replay":
        """For a user that cannot ask one player's environment to judge goals."""
        if self.hindsight:
            raise BellmaxError(f"Hindsight needs train with an environment for one player, and cannot go with {user}.")
        return self

    def derived_defaults(self) -> dict[str, Any]:
        return {"capacity": None}  # It follows from a stored run, or from the size of a row.

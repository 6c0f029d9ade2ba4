"""The settings of replay."""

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
    """How an off-policy agent's experience is stored and sampled. Priorities follow Schaul et al. (2016)."""

    capacity: Capacity | None = None
    """The number of rows stored, over all environments. None is a million, or fewer if those would exceed 2 GiB."""
    prioritized: bool = False
    """Samples each item in proportion to its last error, raised to the power `exponent`."""
    exponent: NonNegative = 0.6
    """How strongly priorities count. 0 samples uniformly."""
    correction: Share | Schedule = Schedule(start=0.4, end=1.0)
    """The exponent of the importance weights. 1 removes all the bias of sampling by priority."""
    max_share: Share = 0.9
    """The weight of a sequence's largest error in its priority. Its mean error gets the rest."""
    hindsight: bool = False
    """Also stores each episode with goals that it reached later on, as judged by the environment's compute_reward."""
    hindsight_goals: Annotated[int, at_most(1_024)] = 4
    """The number of hindsight goals with which each step is stored."""
    host: bool = False
    """Keeps replay in the host's memory rather than the accelerator's, and transfers only the sampled batches."""

    def without_hindsight(self, user: str) -> "Replay":
        """Refuses hindsight on behalf of `user`, which has no single-player environment to judge goals."""
        if self.hindsight:
            raise BellmaxError(f"Hindsight needs train with an environment for one player, and cannot go with {user}.")
        return self

    def derived_defaults(self) -> dict[str, Any]:
        return {"capacity": None}  # It follows from a stored run, or from the size of a row.

"""The settings of remote actors."""

import dataclasses
from typing import Annotated, Literal

from bellmax.errors import BellmaxError
from bellmax.settings import Natural, NonNegative, Settings, Share
from bellmax.settings.schema import Copies, at_most


class Actors(Settings):
    """Actors in processes of their own, on Ray. A bare number stands for `Actors(number)`."""

    count: Annotated[int, at_most(65_536)] = dataclasses.field(kw_only=False)
    """How many actors collect on Ray, each from `num_envs` environments."""
    address: str | None = None
    """A Ray cluster's HOST:PORT. None takes the Ray that this program has joined, or starts one on this machine."""
    cpus: NonNegative | None = None
    """The CPUs that each actor reserves in a cluster. None is one, or one for each of its workers."""
    lead: Copies = 2
    """The rollouts by which an off-policy actor may run ahead of the learner."""
    epsilons: tuple[Share, ...] | Literal["ape-x"] | None = None
    """Each off-policy actor's probability of a uniform action, or "ape-x" for a spread from 0.4 down to 0.0007."""
    restarts: Natural = 10
    """How often each actor is replaced before the run stops."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.epsilons, tuple) and len(self.epsilons) != self.count:
            raise BellmaxError(f"Actors needs {self.count} epsilons, one for each, but has {len(self.epsilons)}.")

    def epsilon_of(self, index: int) -> float | None:
        if self.epsilons == "ape-x":  # Horgan et al. (2018), section 4.1
            return float(0.4 ** (1 + 7 * index / max(self.count - 1, 1)))
        return self.epsilons[index] if self.epsilons else None

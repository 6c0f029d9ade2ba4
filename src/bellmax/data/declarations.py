"""What the user declares about an environment because its spaces cannot express it."""

from collections.abc import Container, Iterable, Mapping
from typing import Annotated, Any, NamedTuple

from bellmax.errors import BellmaxError
from bellmax.settings import Settings
from bellmax.settings.schema import at_most

MASK_KEY = "action_mask"
BEST_REWARD = "best_reward"
"""The key in info that holds the reward of the best action."""
ADAPTED_DISCOUNT_KEY = "TimeStep.discount"
"""The key in info under which an adapter puts the discount, if the environment's steps have one."""
REWARD_PART = "reward/"
"""The prefix of the keys in info under which the parts of a reward are kept."""
Limit = Annotated[int, at_most(2**24)]


class Set(Settings):
    """Marks a part of the observation as a varying number of entities, which all share one encoder.

    The part is a `Sequence`, a `Graph`, an array with a row for each entity, or a `Dict` of such arrays.
    """

    present: str | None = None
    """The key of the observation whose flags say which rows of the array hold an entity. None means that all do."""
    links: str | None = None
    """The key of the observation that lists the links between the array's rows. Each link is the row number of its
    source and that of its target, and a link with a negative number is padding."""
    link_features: str | None = None
    """The key of an array with a row for each of those links."""
    limit: Limit | None = None
    """The largest number of entities in a `Sequence` or `Graph`. None takes the size of a choice among them."""
    edge_limit: Limit | None = None
    """The largest number of edges in a `Graph`."""
    ordered: bool | None = None
    """Whether the order of the rows matters. None means that it does in a `Sequence`, unless a choice is among it."""


class Choice(Settings):
    """Declares how one discrete array of the action relates to a set or to other discrete actions."""

    among: str | None = None
    """The path of the set to choose from. Option i is then row i of that set."""
    distinct: bool = False
    """Whether the elements of this array must differ from each other. They are then drawn in order."""
    after: str | None = None
    """The path of a single choice that this one depends on. The mask may then have a row for each of its options."""


class Constraint(Settings):
    """A limit on a number in info, which is called a cost. A step whose info lacks the number counts as 0."""

    per_step: float | None = None
    """The limit on the cost's mean over steps."""
    per_episode: float | None = None
    """The limit on the mean of the cost's sum over an episode."""
    at_least: bool = False
    """Makes the limit a lower bound, in place of an upper one."""

    def __post_init__(self) -> None:
        if (self.per_step is None) == (self.per_episode is None):
            raise BellmaxError("A Constraint takes either per_step or per_episode, as in Constraint(per_step=0.01).")

    @property
    def limit(self) -> float:
        return (self.per_episode if self.per_step is None else self.per_step) or 0.0

    @property
    def sign(self) -> int:
        """The factor, 1 or -1, that turns the limit into an upper bound."""
        return -1 if self.at_least else 1

    @property
    def period(self) -> str:
        return "per episode" if self.per_step is None else "per step"

    def excess(self, cost: Any) -> Any:
        """Returns how far a mean cost lies beyond the limit. The result is negative for one within it."""
        return self.sign * (cost - self.limit)

    def is_exceeded_by(self, cost: float) -> bool:
        """Costs are kept in 32 bits, so one that lies at the limit may have been rounded past it."""
        return bool(self.excess(cost) > 1e-7 * abs(self.limit))

    @property
    def bound(self) -> str:
        return f"at {'least' if self.at_least else 'most'} {self.limit:,.6g}"


def total_excess(constraints: Iterable[tuple[str, Constraint]], costs: Iterable[float], steps: float) -> float:
    """Returns how far one episode's sums of costs lie beyond their limits, as shares of those. It is 0 within them."""
    excess = 0.0
    for (_, limit), total in zip(constraints, costs, strict=True):
        cost = total if limit.per_step is None else total / steps
        excess += limit.excess(cost) / (abs(limit.limit) or 1.0) if limit.is_exceeded_by(cost) else 0.0
    return excess


class Declarations(NamedTuple):
    mask_key: str = MASK_KEY
    info: tuple[str, ...] = ()
    sets: Mapping[str, Set] = {}
    choices: Mapping[str, Choice] = {}
    seats: tuple[str, ...] = ()
    discount_key: str | None = None
    constraints: Mapping[str, Constraint] = {}
    reward_weights: Mapping[str, float] = {}
    """The weight of each part of the reward. The parts of a vector are named by their positions, from "0"."""

    def given(self, first_info: Container[str]) -> "Declarations":
        """Adds the adapter's discount key if the info of the first reset contains it."""
        is_adapted = self.discount_key is None and ADAPTED_DISCOUNT_KEY in first_info
        return self._replace(discount_key=ADAPTED_DISCOUNT_KEY) if is_adapted else self

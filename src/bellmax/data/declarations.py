"""What the user declares about an environment because its spaces cannot express it."""

from collections.abc import Container, Mapping
from typing import Annotated, NamedTuple

from bellmax.settings import Settings
from bellmax.settings.schema import at_most

MASK_KEY = "action_mask"
BEST_REWARD = "best_reward"
"""The key in info that holds the reward of the best action."""
ADAPTED_DISCOUNT_KEY = "TimeStep.discount"
"""The key in info under which an adapter puts the discount, if the environment's steps have one."""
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


class Declarations(NamedTuple):
    mask_key: str = MASK_KEY
    info: tuple[str, ...] = ()
    sets: Mapping[str, Set] = {}
    choices: Mapping[str, Choice] = {}
    seats: tuple[str, ...] = ()
    discount_key: str | None = None

    def given(self, first_info: Container[str]) -> "Declarations":
        """Adds the adapter's discount key if the info of the first reset contains it."""
        is_adapted = self.discount_key is None and ADAPTED_DISCOUNT_KEY in first_info
        return self._replace(discount_key=ADAPTED_DISCOUNT_KEY) if is_adapted else self

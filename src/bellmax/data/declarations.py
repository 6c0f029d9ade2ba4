"""What the user says about an environment that its spaces cannot."""

from collections.abc import Container, Mapping
from typing import Annotated, NamedTuple

from bellmax.settings import Settings
from bellmax.settings.schema import at_most

MASK_KEY = "action_mask"
BEST_REWARD = "best_reward"
"""The key in info of what the best action would have paid."""
ADAPTED_DISCOUNT_KEY = "TimeStep.discount"
"""Where in info an adapter puts the discount of an environment whose steps have one."""
Limit = Annotated[int, at_most(2**24)]


class Set(Settings):
    """Marks a part of the observation as a varying number of rows, which one network encodes alike.

    It is a `Sequence`, a `Graph`, or an array with a row for each thing, or a `Dict` of such arrays.
    """

    present: str | None = None
    """For an array, the key of the flags of the rows in use. None means that all are."""
    links: str | None = None
    """For an array, the key of `[links, 2]` row numbers: from and to. A negative one marks padding."""
    link_features: str | None = None
    """The key of an array with a row for each of those links."""
    limit: Limit | None = None
    """The most things in a `Sequence` or `Graph`. None is the size of a choice among them."""
    edge_limit: Limit | None = None
    """The most edges in a `Graph`."""
    ordered: bool | None = None
    """Whether the order of the rows matters. None means that it does in a `Sequence`, unless a choice is among it."""


class Choice(Settings):
    """Says more about one discrete array of the action."""

    among: str | None = None
    """A set's path. Option i is then its row i."""
    distinct: bool = False
    """The picks of this array differ from each other, and are drawn in order."""
    after: str | None = None
    """The path of a single choice that this one sees. Its mask may then have a row for each of that one's options."""


class Declarations(NamedTuple):
    mask_key: str = MASK_KEY
    info: tuple[str, ...] = ()
    sets: Mapping[str, Set] = {}
    choices: Mapping[str, Choice] = {}
    seats: tuple[str, ...] = ()
    discount_key: str | None = None

    def given(self, first_info: Container[str]) -> "Declarations":
        """With what the info of a reset shows."""
        is_adapted = self.discount_key is None and ADAPTED_DISCOUNT_KEY in first_info
        return self._replace(discount_key=ADAPTED_DISCOUNT_KEY) if is_adapted else self

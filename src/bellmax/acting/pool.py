"""A policy's earlier selves, as opponents."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Bool

from bellmax.policies.engine import PolicyEngine, Structure
from bellmax.storage.names import fill, named_arrays

MAX_MEMBERS = 16
FIRST_PERIOD = 1000
"""Steps between members. It doubles whenever the pool is full, so the members stay spread over the whole run."""
NEWEST_SHARE = 0.5
"""Of games, against the policy as it is now."""
NEWEST = -1


class Pool:
    newest: PolicyEngine

    def __init__(self, games: int) -> None:
        self.form: Structure | None = None
        self._members: list[PolicyEngine] = []
        self._period = FIRST_PERIOD
        self._steps = 0
        self._chosen = np.full(games, NEWEST)

    def meet(self, learner: PolicyEngine) -> None:
        """Takes the policy that is about to collect. A policy of another form starts a new pool."""
        self.newest = learner
        if learner.structure is not self.form:
            self.form = learner.structure
            self._members = []
            self._steps = 0
            self._chosen[:] = NEWEST

    def count(self, steps: int) -> None:
        """The newest policy has collected so many."""
        if self._steps >= len(self._members) * self._period:
            self._members.append(PolicyEngine.of(self.newest.function))  # without the rest of a learner's state
        if len(self._members) > MAX_MEMBERS:
            self._members = self._members[::2]
            self._period *= 2
            self._chosen //= 2
        self._steps += steps

    def choose(self, began: Bool[np.ndarray, " G"], rng: np.random.Generator) -> None:
        """A member plays a whole game, in all the seats that the learner leaves."""
        if self._members:
            drawn = rng.integers(len(self._members), size=len(began))
            self._chosen = np.where(began, np.where(rng.random(len(began)) < NEWEST_SHARE, NEWEST, drawn), self._chosen)

    def playing(self, games: Bool[np.ndarray, " G"]) -> Iterator[tuple[PolicyEngine, Bool[np.ndarray, " G"]]]:
        for member in np.unique(self._chosen[games]):
            yield self.newest if member == NEWEST else self._members[member], games & (self._chosen == member)

    def snapshot(self) -> dict[str, Any]:
        members = [named_arrays(member.function) for member in self._members]
        return {"members": members, "period": self._period, "steps": self._steps, "chosen": self._chosen}

    def restore(self, snapshot: dict[str, Any]) -> None:
        """It must have met a policy of the members' form."""
        self._members = [PolicyEngine.of(fill(self.newest.function, arrays)) for arrays in snapshot["members"]]
        self._period = snapshot["period"]
        self._steps = snapshot["steps"]
        self._chosen = np.array(snapshot["chosen"])

"""Sets the prices of a run's limits from what training and evaluation show."""

from collections.abc import Mapping

import numpy as np

from bellmax.acting.episodes import COST, STEP_COST
from bellmax.constraints.estimates import Spread
from bellmax.constraints.penalty import Penalty, PenaltyState
from bellmax.constraints.prices import Price
from bellmax.errors import BellmaxError
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.setup import Setup
from bellmax.settings.schema import hints
from bellmax.storage.checkpoints import Snapshot

PRICE = "price/"
LARGEST_WEIGHT = 3.0
"""Once typical costs weigh this many times a typical reward, higher prices shrink the reward instead."""
ADJUSTMENTS = 200
"""Prices are adjusted this many times in a run, or after each round if it has fewer."""


def with_penalty(setup: Setup) -> Setup:
    """Returns the setup in which learning pays for the costs that the environment limits."""
    if not (constraints := dict(setup.spec.constraints)):
        return setup
    if "reward_scale" not in hints(type(setup.agent)):
        name = type(setup.agent).__name__
        raise BellmaxError(f"{name} ignores rewards, so it cannot trade them for constraints. Use IQL or CQL.")
    return setup.wrapped_in(Penalty(keys=tuple(constraints), constraints=tuple(constraints.values())))


class PriceController:
    """Owns the prices, and hands them to the learner at fixed steps, so that a resumed run gets the same ones."""

    kind = "prices"

    def __init__(self, learner: LearnerEngine, total: int, binds_training: bool) -> None:
        self.prices = {key: Price(constraint, binds_training) for key, constraint in learner.setup.spec.constraints}
        self.every = max(total // ADJUSTMENTS, 1)
        self._learner = learner
        self._total = total
        self._rewards, self._lengths = Spread(), Spread()
        self._adjusted_at = 0
        self._length = 1.0
        """The recent mean length of an episode, which turns a price per step into one for the return."""

    def add(self, samples: Mapping[str, np.ndarray]) -> None:
        """Takes the samples of an `EpisodeTracker`."""
        if "length" not in samples:
            return
        self._rewards.add(samples["reward"])
        if len(lengths := samples["length"]):
            self._lengths.add(lengths)
            self._length += (float(lengths.mean()) - self._length) * (0.2 if self._length > 1 else 1)
        for key, price in self.prices.items():
            price.add(samples[COST + key], samples[STEP_COST + key])

    def adjust(self) -> None:
        steps, updates = self._learner.steps, int(self._learner.state.clock.updates)
        share, progress = (steps - self._adjusted_at) / self._total, steps / self._total
        for price in self.prices.values() if updates else ():  # A warm-up heeds no price.
            price.adjust(share, progress, updates / progress, self._rewards, can_give_up=self._lengths.variance > 0)
        self._adjusted_at = steps
        values = np.array([each.value for each in self.prices.values()], np.float32)
        factor = min(LARGEST_WEIGHT / max(sum(each.weight for each in self.prices.values()), 1), 1)
        self._learner.steer(Penalty.name, PenaltyState(values, np.array(factor, np.float32)))

    def metrics(self) -> dict[str, float]:
        """Returns for each limit about how much an episode's return would rise if the limit were looser by 1."""
        return {
            PRICE + key: price.value * (1 if price.constraint.per_step is None else self._length)
            for key, price in self.prices.items()
        }

    def snapshot(self) -> Snapshot:
        prices = [price.snapshot() for price in self.prices.values()]
        spreads = {"rewards": vars(self._rewards), "lengths": vars(self._lengths)}
        return {"prices": prices, **spreads, "steps": self._adjusted_at, "length": self._length}

    def restore(self, snapshot: Snapshot) -> None:
        pairs = zip(self.prices.items(), snapshot["prices"], strict=True)
        self.prices = {key: price.restored(saved) for (key, price), saved in pairs}
        self._rewards, self._lengths = Spread(**snapshot["rewards"]), Spread(**snapshot["lengths"])
        self._adjusted_at, self._length = snapshot["steps"], snapshot["length"]

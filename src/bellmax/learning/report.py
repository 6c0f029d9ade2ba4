"""What a round of learning tells the host."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from bellmax.compute.packing import SMALL
from bellmax.learning import vitals

MEASURED = "vitals_measured"
"""The share of updates that measured the vitals. The others report 0 for them."""


@jax.tree_util.register_dataclass
@dataclass
class Report:
    """A round's metrics in one array, so that they reach the host in one transfer."""

    names: tuple[str, ...] = field(metadata={"static": True})
    values: Float[Array | np.ndarray, " metrics+1"]
    """The metrics, and then 1 if they and the new state are all finite."""

    def read(self) -> tuple[dict[str, float], bool]:
        *values, finite = np.asarray(self.values).tolist()
        metrics = dict(zip(self.names, values, strict=True))
        if (share := metrics.pop(MEASURED, 1.0)) != 1:
            rare = {name: metrics.pop(name) for name in vitals.NAMES if name in metrics}
            metrics |= {name: total / share for name, total in rare.items() if share}
        return metrics if metrics["updates"] else {"updates": 0.0}, bool(finite)

    @property
    def finite(self) -> bool:
        return bool(np.asarray(self.values)[-1])

    def merged(self, rows: Sequence[np.ndarray]) -> "Report":
        """One report from the values of several like this one."""
        table = np.array(rows, np.float64)
        column = self.names.index("updates")
        values = table[:, column] @ table / max(table[:, column].sum(), 1)
        values[column] = table[:, column].sum()
        values[-1] = table[:, -1].min()
        return Report(self.names, values)


def mean_of(rounds: Sequence[dict[str, float]]) -> dict[str, float]:
    """The metrics of several rounds as those of one."""

    def mean(name: str) -> float:
        values, updates = zip(*((each[name], each["updates"]) for each in rounds if name in each), strict=True)
        return float(sum(updates) if name == "updates" else np.average(values, weights=updates))

    return {name: mean(name) for name in dict.fromkeys(name for each in rounds for name in each)}


def all_finite(tree: Any) -> Bool[Array, ""]:
    arrays = jax.tree.leaves(eqx.filter(tree, eqx.is_inexact_array))
    small = jnp.concatenate([array.ravel() for array in arrays if array.size <= SMALL])  # one kernel for them all
    # XLA sums numbers much faster than it combines flags.
    zeros = sum((array - array).sum() for array in (small, *(array for array in arrays if array.size > SMALL)))
    return jnp.isfinite(zeros)

"""An evaluation's costs against their limits, in words and as data."""

import math
from typing import Any

from bellmax.evaluation.scores import Evaluation, costs_never_given


def clearly_exceeded(result: Evaluation) -> list[str]:
    """Returns the keys of the costs whose whole interval lies beyond their limit."""
    return [key for key, each in result.constraints.items() if all(map(each.is_exceeded_by, result.cost(key)[1:]))]


def cost_in_words(result: Evaluation, key: str) -> str:
    constraint, cost = result.constraints[key], result.cost(key)
    if key in costs_never_given(result):
        return f"no step gave {key}, so it counts as 0 against its limit of {constraint.bound}"
    is_clear = constraint.is_exceeded_by(cost.low) == constraint.is_exceeded_by(cost.high) and len(result.returns) > 1
    verb = "breaks" if key in result.exceeded else "meets"
    caveat = "" if is_clear else ", but not significantly"
    return f"{key} is {cost} {constraint.period}, which {verb} its limit of {constraint.bound}{caveat}"


def costs_to_json(result: Evaluation) -> dict[str, Any]:
    """Returns each cost with its interval and its limit, for a command's output."""
    return {
        key: {name: end if math.isfinite(end) else None for name, end in result.cost(key)._asdict().items()}
        | {"limit": each.limit, "exceeded": key in result.exceeded}
        for key, each in result.constraints.items()
    }

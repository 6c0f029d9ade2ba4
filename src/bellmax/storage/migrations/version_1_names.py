"""Version 1 named a tensor by its path through the classes of the time, and of Optax."""

import re
from collections.abc import Mapping

import numpy as np

Arrays = dict[str, np.ndarray]

LAYERS = {
    r"encoder\.parts\.(\d+)\.arrays": r"encoders.\1.own",
    r"encoder\.parts\.(\d+)\.(projection|embedding|kernels|biases)": r"encoders.\1.\2",
    r"cell\.cell\.arrays": r"memory.own",
    r"trunk\.cell\.project": r"trunk.memory.input",
    r"trunk\.cell\.recurrent": r"trunk.memory.recurrent",
    r"(head|heads\.\d+)\.torso\.layers": r"\1.torso",
    r"(head|heads\.\d+)\.(torso|output)\.arrays": r"\1.\2.own",
}
STATISTICS = {
    r"senses\.moments\.(\d+)\.rows": r"observation.\1.count",
    r"senses\.moments": r"observation",
    r"return_moments\.rows": r"returns.count",
    r"return_moments": r"returns",
    r"accrued": r"running_returns",
}
ROWS = {
    rf"rows\.arrival\.{index}": f"rows.{name}"
    for index, name in enumerate(["observation", "reward", "mask", "info", "carry"])
}
NO_TALLY = {f"tally.{name}": np.zeros((), np.float32) for name in ("steps", "changes", "truncations")} | {
    "tally.ruled_out": np.ones((), bool)
}
"""Version 1 never fitted gamma."""
FLAT_MOMENT = re.compile(r"(.*)\.optimizer_state\.1\.0\.(mu|nu)")


def policy(arrays: Arrays) -> Arrays:
    return {
        _renamed(name, LAYERS if name.startswith("model.") else STATISTICS): array for name, array in arrays.items()
    }


def statistics(arrays: Arrays) -> Arrays:
    return {_renamed(name, STATISTICS): array for name, array in arrays.items()} | (NO_TALLY if arrays else {})


def ring(arrays: Arrays) -> Arrays:
    return {_renamed(name, ROWS): array for name, array in arrays.items()}


def learner(arrays: Arrays, has_own_optimizer: bool) -> Arrays:
    renamed = {f"statistics.{name}": array for name, array in NO_TALLY.items()}
    for name, array in (arrays if has_own_optimizer else _with_moments_by_weight(arrays)).items():
        if name.startswith("agent."):
            name = _renamed(name.replace(".optimizer_state.1", ".optimizer", 1), LAYERS)
        elif name.startswith("intake."):
            name = "statistics." + _renamed(name.removeprefix("intake."), STATISTICS)
        elif name == "clock.words":
            name = "clock.steps"
        renamed[name] = array
    return renamed


def _with_moments_by_weight(arrays: Arrays) -> Arrays:
    """Each moment was one vector over a model's float arrays, in the order in which the file lists those."""
    result = {}
    for name, array in arrays.items():
        if not (moment := FLAT_MOMENT.fullmatch(name)):
            result[re.sub(r"\.optimizer_state\.1\.0\.count$", ".optimizer.count", name)] = array
            continue
        model = f"{moment[1]}.model"
        target = f"{moment[1]}.optimizer.{'first' if moment[2] == 'mu' else 'second'}_moment"
        start = 0
        for path, weight in arrays.items():
            if f"{path}.".startswith(f"{model}.") and weight.dtype.kind not in "biu":
                result[target + path.removeprefix(model)] = array[start : start + weight.size].reshape(weight.shape)
                start += weight.size
    return result


def _renamed(name: str, patterns: Mapping[str, str]) -> str:
    """Only the earliest match counts, since all that follows it may be the user's own names."""
    matches = [(re.search(rf"(?<![^.]){old}(?![^.])", name), new) for old, new in patterns.items()]
    found = [(match, new) for match, new in matches if match]
    if not found:
        return name
    match, new = min(found, key=lambda pair: pair[0].start())
    return name[: match.start()] + match.expand(new) + name[match.end() :]

"""Policy files: a spec, a description of the network, and named weights."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, FileError
from bellmax.networks.config import Network
from bellmax.networks.preprocessor import Preprocessor
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.policies.linear import LinearModel
from bellmax.policies.models import DeterministicModel, StochasticModel
from bellmax.policies.values import QModel
from bellmax.settings.schema import CODE, from_table
from bellmax.storage.files import Format, PathLike
from bellmax.storage.names import fill, named_arrays

POLICY = Format("policy", version=1, max_bytes=2**32)
LAST_POLICY = "last.policy"
MAX_OBSERVATION_ARRAYS = 1024

MODELS: dict[str, Any] = {model.kind: model for model in (StochasticModel, DeterministicModel, QModel, LinearModel)}


def save(behaviour: PolicyFunction, path: PathLike, score: float | None = None) -> None:
    model, exploration = behaviour.model, behaviour.exploration
    if type(model) not in MODELS.values():
        raise BellmaxError(f"A policy file cannot describe a {type(model).__name__}. Export the policy instead.")
    content = {
        "spec": model.spec.to_json(),
        **behaviour.description(),
        "exploration": exploration and jax.tree.map(float, exploration._asdict()),
        "score": score,
        "weights": named_arrays(PolicyFunction(behaviour.preprocessor, model)),
    }
    POLICY.write(path, content)


def load(path: PathLike, network: Network | None) -> PolicyFunction:
    path = Path(path).expanduser()
    if not (path / LAST_POLICY).exists() and (inner := sorted(path.glob(f"*/{LAST_POLICY}"))):
        raise FileError(f"{path} holds several runs. Name one, such as {inner[0].parent}.")
    path = path / LAST_POLICY if path.is_dir() else path
    content = POLICY.read(path)
    try:
        spec, options = EnvSpec.from_json(content["spec"]), dict(content["model"])
        if len(spec.observation.leaves) > MAX_OBSERVATION_ARRAYS:
            raise BellmaxError(f"Its observation has more than {MAX_OBSERVATION_ARRAYS:,} arrays.")
        described, model = _with_code(content["network"], network), MODELS[options.pop("kind")]

        def build() -> PolicyFunction:
            preprocessor = Preprocessor.fresh(spec.observation, described.frames, content["normalized"])
            return PolicyFunction(preprocessor, model(described, spec, jax.random.key(0), **options))

        # Only shapes are made, so a description far larger than the file's weights allocates nothing.
        greedy = fill(jax.eval_shape(build), content["weights"])
        exploration = content["exploration"] and Exploration(**jax.tree.map(np.float32, content["exploration"]))
    except BellmaxError as error:
        raise FileError(f"Cannot load {path}. {error}") from error.__cause__
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, IndexError, RecursionError) as error:
        raise FileError(f"{path} does not describe a policy ({error!r:.200}).") from None
    return PolicyFunction(greedy.preprocessor, greedy.model, exploration)


def _with_code(table: dict[str, Any], given: Network | None) -> Network:
    """The stored network, with the user's factories where the file has only their places."""
    given = given or Network()
    parts = {name: getattr(given, name) for name, value in table.items() if value == CODE}
    encoders = {key: given.encoders.get(key) for key in table["encoders"]}
    needed = {**parts, **{f'encoders["{key}"]': factory for key, factory in encoders.items()}}
    if missing := [name for name, factory in needed.items() if not callable(factory)]:
        raise BellmaxError(
            f"It was trained with your own {', '.join(missing)}, and a policy file holds no code. "
            "Pass the same network: bellmax.load_policy(path, network=bellmax.Network(...))."
        )
    network: Network = from_table(Network, {**table, **parts, "encoders": encoders})
    return network

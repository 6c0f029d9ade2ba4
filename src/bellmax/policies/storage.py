"""Policy files: a spec, a description of the model, and named weights."""

import dataclasses
import json
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.compute.precision import in_32_bits
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, FileError, shell_word
from bellmax.models import critics
from bellmax.models.heads import DeterministicModel, Model, StochasticModel
from bellmax.models.linear import LinearModel, NeuralLinearModel
from bellmax.models.values import QModel
from bellmax.networks.config import Network
from bellmax.networks.preprocessor import Normalizers, Preprocessor
from bellmax.networks.rules import ModelSpec, Rules
from bellmax.policies.function import Exploration, PolicyFunction
from bellmax.settings import checked
from bellmax.settings.resolution import with_stored
from bellmax.settings.schema import from_table
from bellmax.settings.tables import differences, to_table
from bellmax.settings.tags import CODE, is_code
from bellmax.storage.archives import Format
from bellmax.storage.files import PathLike
from bellmax.storage.folder import RunFolder
from bellmax.storage.names import fill, named_arrays

POLICY = Format("policy", max_bytes=2**32)
MAX_OBSERVATION_ARRAYS = 4096

MODELS: dict[str, Any] = {
    model.kind: model for model in (StochasticModel, DeterministicModel, QModel, LinearModel, NeuralLinearModel)
}


def save(function: PolicyFunction, path: PathLike, score: float | None = None) -> None:
    POLICY.write(path, _content(function, score))


def size_of(function: PolicyFunction, path: PathLike) -> int:
    """Returns the size of the file that `save` would write, and raises the same errors."""
    return POLICY.size_of(path, _content(function, None))


def require_storable(spec: EnvSpec) -> None:
    if (count := len(spec.observation.leaves)) > MAX_OBSERVATION_ARRAYS:
        raise BellmaxError(
            f"The observation has {count:,} arrays, and a policy file takes at most {MAX_OBSERVATION_ARRAYS:,}. "
            "Join them, as gymnasium.wrappers.FlattenObservation does."
        )


def _content(function: PolicyFunction, score: float | None) -> dict[str, Any]:
    model = function.model
    exploration = function.exploration
    require_storable(model.spec)
    description = function.description()
    if type(model) not in MODELS.values():
        _require_rebuildable(model)
        description["model"] |= {"kind": CODE, "class": type(model).__name__}
    return {
        "spec": model.spec.to_json(),
        **description,
        "critic": function.critic and critics.description_of(function.critic),
        "exploration": None if exploration is None else jax.tree.map(float, exploration._asdict()),
        "sampled": function.is_sampled,
        "seat": function.seat,
        "score": score,
        "weights": named_arrays(function.greedy()),
    }


def _require_rebuildable(model: Model) -> None:
    """A user's model that loading would build differently must be refused now, while its weights still exist."""
    kind = type(model)
    try:
        options = json.loads(json.dumps({name: getattr(model, name) for name in model.option_names}))
        rebuilt = jax.eval_shape(lambda: cast(Any, kind)(model.network, model.spec, jax.random.key(0), **options))
        fill(rebuilt, named_arrays(model))
        for field in dataclasses.fields(model):
            if field.metadata.get("static") and getattr(rebuilt, field.name) != getattr(model, field.name):
                raise ValueError(f"its {field.name} would differ")
    except Exception as error:
        raise BellmaxError(
            f"A policy file builds its model as {kind.__name__}(network, spec, key, **options), which fails here "
            f"({error!s:.200}). It must accept all of {model.option_names}. List each further argument in "
            "option_names, and keep it in a static field."
        ) from None


def score_in(path: PathLike) -> float | None:
    score: float | None = POLICY.read(path)["score"]
    return score


def holds(path: PathLike, function: PolicyFunction) -> bool:
    """Whether the file has this policy's weights. Reward units are not compared, since some files lack them."""
    stored = POLICY.read(path)["weights"]
    arrays = named_arrays(PolicyFunction(function.preprocessor, function.model))
    return all(np.array_equal(stored.get(name, ()), array) for name, array in arrays.items())


def load(path: PathLike, network: Network | None, own_model: Callable[[EnvSpec], type | None]) -> PolicyFunction:
    """Reads a file or the policy that a run delivers. `own_model` is asked only if the file needs a user's model."""
    given = Path(path).expanduser()
    path = _policy_file(given)
    content = POLICY.read(path)
    try:
        if path == RunFolder(given).last_policy and "constraints" in content["spec"]:
            raise BellmaxError(
                "Its run has not ended, so no policy has been shown to meet the limits. Resume the run, or name this "
                "file to get its newest policy all the same."
            )
        return _described_by(content, network or Network(), own_model)
    except BellmaxError as error:
        raise FileError(f"Cannot load {path}. {error}") from error.__cause__
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FileError(f"{path} does not describe a policy ({error!r:.200}).") from None


@in_32_bits
def _described_by(content: Mapping[str, Any], given: Network, own_model: Callable[[EnvSpec], Any]) -> PolicyFunction:
    spec = EnvSpec.from_json(content["spec"])
    require_storable(spec)
    spec = ModelSpec.ruled_by(from_table(Rules, content["rules"]), spec)
    normalizers = checked(content["normalizers"], Normalizers, "Its normalizers")
    network = _with_code(content["network"], given)
    options = dict(content["model"])
    kind, name = options.pop("kind"), options.pop("class", None)
    model = own_model(spec.env) if kind == CODE else MODELS[kind]
    if kind == CODE and getattr(model, "__name__", None) != name:
        raise BellmaxError(
            f"It was trained with your own model class {name!s:.80}, and a policy file holds no code. "
            f"Only Python can load it, and only with that class: bellmax.load_policy(path, model={name!s:.80})."
        )

    def build() -> PolicyFunction:
        preprocessor = Preprocessor.fresh(spec, network.frames, normalizers)
        units: Any = {name: jnp.zeros(()) for name in ("reward_unit", "reward_scale") if name in content["weights"]}
        built = model(network, spec, jax.random.key(0), **options)
        code_version = uuid.uuid4() if is_code([content["network"], kind]) else None
        critic = content["critic"] and critics.described_critic(content["critic"], built, jax.random.key(0))
        return PolicyFunction(preprocessor, built, critic=critic, code_version=code_version, **units)

    # Only shapes are made, so a description far larger than the file's weights allocates nothing.
    greedy = fill(jax.eval_shape(build), content["weights"])
    if content["seat"] is not None:
        greedy = spec.task.seated(greedy, checked(content["seat"], str, "Its seat"))
    if content["sampled"]:
        return greedy.sampled()
    if content["exploration"] is None:
        return greedy
    exploration = Exploration(**jax.tree.map(np.float32, content["exploration"]))
    return dataclasses.replace(greedy, exploration=exploration)


def _with_code(table: dict[str, Any], given: Network) -> Network:
    """Returns the stored network, with the user's factories in place of the file's placeholders for them."""
    parts = {name: getattr(given, name) for name, value in table.items() if value == CODE}
    encoders = {key: given.encoders.get(key) for key in table["encoders"]}
    needed = {**parts, **{f'encoders["{key}"]': factory for key, factory in encoders.items()}}
    if missing := [name for name, factory in needed.items() if not callable(factory)]:
        raise BellmaxError(
            f"It was trained with your own {', '.join(missing)}, and a policy file holds no code. "
            "Pass the same network: bellmax.load_policy(path, network=bellmax.Network(...))."
        )
    network: Network = from_table(Network, {**table, **parts, "encoders": encoders})
    if found := differences(to_table(network), to_table(with_stored(given.completed_by(network), table))):
        raise BellmaxError(f"It was trained with another network: {'; '.join(found):.600}.")
    return network


def _policy_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    folder = RunFolder(path)
    own = folder.delivered_policy if folder.delivered_policy.exists() else folder.last_policy
    if not own.exists() and (inner := sorted(path.glob(f"*/{own.name}"))):
        raise FileError(f"{path} holds several runs. Name one, such as {shell_word(inner[0].parent)}.")
    return own

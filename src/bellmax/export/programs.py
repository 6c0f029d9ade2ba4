"""Exports a policy as a self-contained program with flat, named inputs and outputs."""

import functools
import json
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from bellmax.compute import platforms
from bellmax.compute.precision import in_32_bits
from bellmax.data import spaces
from bellmax.data.experience import Sample
from bellmax.data.sets import array_paths
from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, import_extra
from bellmax.maths.distributions import by_choice
from bellmax.networks.entities import Features
from bellmax.policies.function import PolicyFunction
from bellmax.policies.ranges import TrainingRanges
from bellmax.storage import files

VERSION = 1
RANGES_KEY = "training_ranges"
"""The key in an export's metadata of the JSON text that gives the range of each input in training."""
FlatFunction = Callable[[dict[str, Any]], dict[str, Any]]


def export(function: PolicyFunction, path: files.PathLike) -> None:
    data = serialized(function, Path(path).suffix)
    with files.replacing(path) as partial:
        partial.write_bytes(data)


@in_32_bits
def serialized(function: PolicyFunction, suffix: str) -> bytes:
    with platforms.exporting():
        ranges = json.dumps(TrainingRanges(function).as_json())
        return serializer(suffix)(*_program(function), function.model.spec, ranges)


def serializer(suffix: str) -> Callable[[FlatFunction, dict[str, np.ndarray], EnvSpec, str], bytes]:
    if suffix == ".onnx":
        import_extra("jax2onnx", "onnx")
        return _onnx
    if suffix == ".tflite":
        import_extra("ai_edge_litert", "litert")
        return _litert
    if suffix == ".stablehlo":
        return _stablehlo
    raise BellmaxError(f"An export's name must end in .stablehlo, .onnx or .tflite, but ends in {suffix!r}.")


def _program(function: PolicyFunction) -> tuple[FlatFunction, dict[str, np.ndarray]]:
    """Returns the program, and an example of its inputs with a batch of one."""
    function = (function if function.is_sampled else function.greedy()).without_critic()
    spec = function.model.spec
    ranges = TrainingRanges(function)
    observed = spaces.paths(spec.observation, "observation")
    acted = spaces.paths(spec.action, "action")
    blank, structure = jax.tree.flatten(function.blank_state(1))
    remembered = [f"state.{index}" for index in range(len(blank))]
    example = dict(zip(observed, spec.observation.flatten(spaces.zeros(spec.observation, (1,))), strict=True))
    for key in spec.task.derived_inputs:
        del example[f"observation.{key}"]
    if spec.masked:
        example["action_mask"] = np.ones((1, spec.options.mask_size), bool)
    if function.is_sampled:
        sizes = {"gumbel": spec.layout.choices, "normal": spec.layout.amounts}
        example |= {name: np.zeros((1, size), np.float32) for name, size in sizes.items() if size}
    if blank:
        example |= {"first": np.ones(1, bool), **dict(zip(remembered, blank, strict=True))}

    def program(inputs: dict[str, Any]) -> dict[str, Any]:
        first = inputs["first"] if blank else jnp.ones(next(iter(inputs.values())).shape[0], bool)
        given = spec.observation.unflatten([inputs.get(name) for name in observed])
        observation = spec.joins(spec.task.completed(given, jnp), jnp, first)
        state = jax.tree.unflatten(structure, [inputs[name] for name in remembered])
        features, state = function.perceive(ranges.repaired(observation), first, state)
        action = spec.layout.decode(_chosen(function, features, inputs), jnp)
        outputs = dict(zip(acted, spec.action.flatten(action), strict=True))
        outputs |= {f"next_{name}": leaf for name, leaf in zip(remembered, jax.tree.leaves(state), strict=True)}
        return outputs | {"untrusted": ranges.untrusted(observation, first.shape[0])}

    exported, inputs = spec.task.exported(spec, program, example)
    exported.__name__ = f"bellmax_policy_v{VERSION}"
    return exported, inputs


def _chosen(function: PolicyFunction, features: Features, inputs: dict[str, Any]) -> Sample:
    options = function.model.spec.options.among(features.rows)
    legal = inputs.get("action_mask")
    if options.parts:
        legal = options.playable(legal, features.present, features.pooled.shape[:1], jnp)
    if not function.is_sampled:
        return function.choose(features, legal, None, None)[1]
    model = function.stochastic_model("sample from")
    gumbel = by_choice(inputs["gumbel"], options.sizes) if "gumbel" in inputs else jnp.zeros(())
    return model.squash(model.distribution(features, legal).sample_with(gumbel, inputs.get("normal", jnp.zeros(()))))


def _shapes(example: dict[str, np.ndarray], spec: EnvSpec, suffix: str) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the inputs' shapes, with symbols for the batch and each set's rows and links if the format allows."""
    if suffix == ".tflite":
        return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in example.items()}
    scope = jax.export.SymbolicScope()
    counts: dict[str, Any] = {}
    for number, each in enumerate(spec.sets):
        rows, links = jax.export.symbolic_shape(f"rows{number}, links{number}", scope=scope)
        counts |= dict.fromkeys(each.by_row, rows) | dict.fromkeys(each.by_link, links)
    options = spec.options.among({each.path: counts[each.rows[0]] for each in spec.sets})
    names = zip(spaces.paths(spec.observation, "observation"), array_paths(spec.observation), strict=True)
    second = {name: counts[path] for name, path in names if path in counts}
    second |= {"action_mask": options.mask_size, "gumbel": sum(options.sizes)}
    # jax2onnx 0.17 miscounts when it concatenates axes of symbolic size, as for the options of several actions.
    if suffix == ".onnx" and len(spec.options.sizes) > 1 and any(part.among for part in spec.options.parts):
        second = {}
    (batch,) = jax.export.symbolic_shape("batch", scope=scope)
    shapes = {}
    for name, array in example.items():
        inner = (second[name], *array.shape[2:]) if name in second else array.shape[1:]
        shapes[name] = jax.ShapeDtypeStruct((batch, *inner), array.dtype)
    return shapes


def _stablehlo(program: FlatFunction, example: dict[str, np.ndarray], spec: EnvSpec, ranges: str) -> bytes:
    @functools.wraps(program)
    def annotated(inputs: dict[str, Any]) -> dict[str, Any]:
        """Attaches the ranges to the last operation, since the format has no metadata of its own."""
        outputs = program(inputs)
        trusted = ~outputs["untrusted"]
        with set_xla_metadata(**{RANGES_KEY: ranges}):
            return outputs | {"untrusted": jax.lax.bitwise_not(trusted)}

    exporter = jax.export.export(jax.jit(annotated), platforms=("cpu", "cuda", "rocm", "tpu"))
    frames = platforms.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)  # The file would otherwise show the user's paths.
    try:
        return bytes(exporter(_shapes(example, spec, ".stablehlo")).serialize())
    except Exception as error:  # such as a callback into Python in a module of the user's
        raise BellmaxError(f"JAX cannot export this policy: {error!r:.400}.") from error
    finally:
        jax.config.update("jax_traceback_in_locations_limit", frames)


def _onnx(program: FlatFunction, example: dict[str, np.ndarray], spec: EnvSpec, ranges: str) -> bytes:
    outputs = list(jax.eval_shape(program, example))

    def positional(*arrays: Any) -> tuple[Any, ...]:
        with jax.disable_jit():  # jax2onnx 0.17 fails on an inner jit under JAX 0.12.
            results = program(dict(zip(example, arrays, strict=True)))
        return tuple(results[name] for name in outputs)

    shapes = [
        jax.ShapeDtypeStruct([size if isinstance(size, int) else str(size) for size in each.shape], each.dtype)
        for each in _shapes(example, spec, ".onnx").values()
    ]
    logging.getLogger("onnx_ir.serde").setLevel(logging.ERROR)  # It remarks on every shape constant.
    try:
        with warnings.catch_warnings():
            # jax2onnx types some Python numbers as float64, also in a user's modules. JAX narrows them again.
            warnings.filterwarnings("ignore", "Explicitly requested dtype float64")
            model = import_extra("jax2onnx", "onnx").to_onnx(
                positional, shapes, model_name=program.__name__, input_names=list(example), output_names=outputs
            )
    except Exception as error:
        raise BellmaxError(
            f"jax2onnx cannot convert this policy: {error!r:.400}. StableHLO takes any network."
        ) from error
    model.metadata_props.add(key=RANGES_KEY, value=ranges)
    return bytes(model.SerializeToString())


def _litert(program: FlatFunction, example: dict[str, np.ndarray], spec: EnvSpec, ranges: str) -> bytes:
    from bellmax.export import litert  # It needs the extra.

    try:
        return litert.converted(program, example, {RANGES_KEY: ranges})
    except Exception as error:
        reason = str(error).strip().rstrip(".")
        raise BellmaxError(
            f"Bellmax cannot convert this policy to LiteRT. {reason:.400}. StableHLO takes more operations."
        ) from error


@in_32_bits
def signature(function: PolicyFunction, suffix: str) -> dict[str, dict[str, Any]]:
    """Returns the shapes and dtypes of an export's inputs and outputs."""
    program, example = _program(function)
    inputs = _shapes(example, function.model.spec, suffix)
    return {"input": inputs, "output": jax.eval_shape(program, inputs)}

import math
import tempfile
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

import bellmax as bx
from bellmax.data import experience
from bellmax.policies.engine import PolicyEngine
from bellmax.storage.folder import RunFolder

SMALL = bx.Network(hidden=(16,))


def small(memory=None, **options):
    return bx.Network(hidden=(16,), memory=memory, memory_size=8, **options)


def random_steps(envs, count, seed=0):
    rng, steps = np.random.default_rng(seed), [envs.reset(seed=seed)]
    for _ in range(count):
        steps.append(envs.step(envs.spec.layout.random(rng, envs.num_envs, envs.spec.unpack(steps[-1].mask))))
    return experience.stack(steps)


def learner_and_actor(agent, env, num_envs=2, **options):
    envs = bx.make_envs(env, num_envs=num_envs)
    return bx.Learner(agent, envs.spec, **options), bx.Actor(envs)


def trajectories_of(learner, rollout):
    """What an on-policy agent would see of the rollout now."""
    engine = learner._engine
    return engine.update.trajectories(engine.state.statistics, engine.update.prepare(rollout))


def read_rows(folder):
    return RunFolder(Path(folder)).rows()


def saved(owner, prefix=""):
    """The tensors that a policy, a learner, a buffer or a run's learner saves, by their names after the prefix."""
    with tempfile.TemporaryDirectory() as folder:
        path, top = Path(folder, "file"), "learner/"
        if isinstance(owner, bx.Policy):
            owner.save(path)
            top = "weights/"
        elif isinstance(owner, bx.Run):
            path = max(owner.run_dir.glob("checkpoints/*.checkpoint"))
        else:
            bx.save_checkpoint(path, learner=owner)
        tensors = safetensors.numpy.load_file(path)
    start = top + prefix
    return {name.removeprefix(start): tensors[name] for name in sorted(tensors) if name.startswith(start)}


def assert_same(first, second):
    first, second = (jax.tree.leaves(saved(tree) if isinstance(tree, bx.Policy) else tree) for tree in (first, second))
    assert len(first) == len(second) > 0
    for a, b in zip(first, second, strict=True):
        np.testing.assert_array_equal(a, b)


def scrambled(policy, scale=0.5):
    """A policy with random weights and statistics, so that its actions depend on everything."""
    rng = np.random.default_rng(0)

    def scramble(path, leaf):
        # Wide layers get less, or outputs grow with depth until float32's rounding outweighs any tolerance.
        inputs = math.prod(leaf.shape[:-1])
        noise = scale / math.sqrt(max(inputs / 32, 1)) * rng.standard_normal(leaf.shape, np.float32)
        name = getattr(path[-1], "name", "")
        ends = {"low": -10 - np.abs(noise), "high": 10 + np.abs(noise), "variance": np.abs(noise) / 10}
        return np.asarray(leaf + ends.get(name, noise))

    return bx.Policy(PolicyEngine.of(jax.tree.map_with_path(scramble, policy._engine.function)))


def runner(path):
    """An export as a function of its named inputs."""
    if path.endswith(".stablehlo"):
        return jax.export.deserialize(bytearray(Path(path).read_bytes())).call, None
    if path.endswith(".tflite"):
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(path)
        call = interpreter.get_signature_runner()
        details = call.get_input_details()

        def row_by_row(inputs):
            columns = {name: np.asarray(array, details[name]["dtype"]) for name, array in inputs.items()}
            count = len(next(iter(columns.values())))
            rows = [call(**{name: array[row : row + 1] for name, array in columns.items()}) for row in range(count)]
            return {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}

        return row_by_row, interpreter
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), session

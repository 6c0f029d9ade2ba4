"""LiteRT's interpreter acts as the policy does, and computes each operation as JAX does."""

import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from environments import Counter
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import SMALL, learner_and_actor, random_steps, runner, scrambled, small
from jax import lax
from numpy.testing import assert_allclose
from workshop import workshop

import bellmax as bx
from bellmax.cli import main
from bellmax.data import spaces
from bellmax.envs import RandomEnv
from bellmax.export import litert

NESTED = Dict(arm=Tuple([Box(-9, 9, (2,)), Discrete(4, start=1)]), wide=Box(0, 9, (70,), np.int32))
MIXED = Dict(tool=MultiDiscrete([3, 2], start=[-1, 5]), force=Box(10, 20, ()), free=Box(-np.inf, np.inf, (2,)))
DTYPES = [np.int8, np.uint8, np.int16, np.uint16, np.uint32, np.int64, np.float16, np.float64]
TYPED = Tuple([*(Box(0, 100, (2,), dtype) for dtype in DTYPES), MultiBinary(3), Box(0, 1, (2,), bool)])
VECTOR = Box(-1, 1, (3,))
SETS = small(set_width=8, set_rounds=1)


def random_env(observed, acted):
    return lambda: RandomEnv(observed, acted, masked=not isinstance(acted, Box), max_episode_steps=4)


def untrained(agent, spec):
    replay = bx.Replay(capacity=50) if isinstance(agent, bx.agents.OffPolicyAgent) else None
    return scrambled(bx.Learner(agent, spec, replay=replay).policy, 0.2)


def named(space, name, value):
    return dict(zip(spaces.paths(space, name), space.flatten(value), strict=True))


def assert_acts_alike(agent, env):
    envs = bx.make_envs(env, num_envs=3)
    spec = envs.spec
    policy = untrained(agent, spec)
    policy.export("policy.tflite")
    call, interpreter = runner("policy.tflite")
    inputs = interpreter.get_signature_runner().get_input_details()
    memory = {name: np.zeros((3, *each["shape"][1:])) for name, each in inputs.items() if name.startswith("state.")}
    steps = random_steps(envs, 12)
    state = None
    seen = set()
    for row in range(12):
        step = steps[row]
        legal = spec.unpack(step.mask)
        actions, state = policy.act_batch(step.observation, state, first=step.first, mask=legal)
        given = named(spec.observation, "observation", step.observation) | {"action_mask": legal, "first": step.first}
        outputs = call({name: (given | memory)[name] for name in inputs})
        memory = {name: outputs[f"next_{name}"] for name in memory}
        for name, action in named(spec.action, "action", actions).items():
            tolerance = 2e-3 if action.dtype == np.float16 else 1e-5
            assert_allclose(np.float64(outputs[name]), np.float64(action), rtol=tolerance, atol=1e-4)
        seen.add(str(actions))
    assert len(seen) > 3


def test_masks_memory_frames_and_mixed_actions():
    assert_acts_alike(bx.PPO(network=small("lstm", frames=2), squash=True), random_env(NESTED, MIXED))


CASES = {
    "gru": (bx.SAC(network=small("gru", layer_norm=True)), random_env(NESTED, MIXED)),
    "images": (bx.TD3(network=small(frames=2)), random_env(Box(0, 255, (36, 40, 3), np.uint8), Box(-2, 2, (2,)))),
    "labels": (bx.DQN(network=SMALL), random_env(Discrete(1000), MultiDiscrete([3, 4]))),
    "quantities": (bx.PPO(network=SMALL), random_env(VECTOR, Tuple([Box(0, 300, (2,), np.int32), Discrete(3)]))),
    "joint": (bx.DQN(network=small("gru"), joint=True), random_env(VECTOR, MultiDiscrete([3, 2]))),
    "atoms": (bx.C51(network=SMALL, atoms=5), random_env(VECTOR, MultiDiscrete([3, 2]))),
    "scalar": (bx.DDPG(network=SMALL), random_env(Box(-1, 1, ()), Box(0, 1, (1,)))),
    "dtypes": (bx.REINFORCE(network=small(frames=2)), random_env(TYPED, TYPED)),
    "bandit": (bx.LinUCB(), random_env(VECTOR, Discrete(4))),
    "sets": (bx.PPO(network=SETS), workshop()),
    "sets-values": (bx.DQN(network=SETS), workshop()),
    "sets-beyond-enumeration": (bx.C51(network=SETS, atoms=5), workshop(jobs=30, machines=9, helpers=20)),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", CASES)
def test_the_interpreter_acts_as_the_policy(name):
    assert_acts_alike(*CASES[name])


@pytest.mark.thorough
@pytest.mark.parametrize("env", [random_env(VECTOR, MIXED), workshop()], ids=["mixed", "sets"])
def test_a_sampled_export_draws_what_stablehlo_draws_from_the_same_numbers(env):
    envs = bx.make_envs(env, num_envs=20)
    policy = untrained(bx.PPO(network=SETS), envs.spec).sampled()
    policy.export("policy.tflite")
    policy.export("policy.stablehlo")
    call, interpreter = runner("policy.tflite")
    step = envs.reset(seed=0)
    inputs = named(envs.spec.observation, "observation", step.observation)
    inputs["action_mask"] = envs.spec.unpack(step.mask)
    noise = {}
    for name, each in interpreter.get_signature_runner().get_input_details().items():
        if name not in inputs:
            noise[name] = np.float32(getattr(np.random.default_rng(0), name)(size=(20, each["shape"][1])))
    drawn = call(inputs | noise)
    greedy = call(inputs | jax.tree.map(np.zeros_like, noise))
    for name, expected in runner("policy.stablehlo")[0](inputs | noise).items():
        assert_allclose(drawn[name], expected, atol=1e-4)
        assert name == "untrusted" or (drawn[name] != greedy[name]).any()


def reshaped_and_read_again(x, i):
    doubled = 2 * abs(i)
    return [jnp.concatenate([(doubled.reshape(4, 2) + 100).reshape(2, 4), doubled])]


def convolved(x, i):
    with jax.ensure_compile_time_eval():
        layer = eqx.nn.Conv2d(2, 5, (2, 3), stride=(1, 2), padding=(1, 2), key=jax.random.key(0))
    return [layer(x)]


ROWS = np.array([2, 0, 2, 1])
OPERATIONS = {
    "activations": lambda x, i: [getattr(jax.nn, name)(x) for name in ("elu", "gelu", "silu", "softplus", "softmax")],
    "functions": lambda x, i: [jnp.sin(x), jnp.cos(-x), jnp.sign(x), jnp.floor(x), jnp.ceil(x), (x + 9) ** -2, x**0],
    "rounding": lambda x, i: [jnp.round(i / 2), (9 * x).astype(int), lax.div(i, 2), abs(i), -i, jnp.sign(i)],
    "overflow": lambda x, i: [i.astype(jnp.uint8) * 100, i.astype(jnp.int8) * 100 > 0],
    "reductions": lambda x, i: [x.min((0, 2)), x.sum(), (i > 0).all(1), (i > 0).any(), lax.cumsum(i, 1, reverse=True)],
    "ties": lambda x, i: [i.clip(0, 1).argmax(1), *lax.top_k(jnp.float32(i.clip(0, 1)), 3)],
    "moves": lambda x, i: [x[:, ::2, 1:], x[::-1], x.T, lax.reshape(x, (24,), (2, 0, 1)), *jnp.split(x, [0, 1], 2)],
    "joins": lambda x, i: [jnp.pad(x, [(0, 1), (0, 0), (2, 1)], constant_values=7), jnp.stack([i > 0, i < 0], 1)],
    "products": lambda x, i: [jnp.einsum("abc,dbc->bda", x, x), np.float32([[1, 2]]) @ x[:, 0], x @ jnp.arange(4.0)],
    "convolution": convolved,
    "shared-memory": reshaped_and_read_again,
    "repeats": lambda x, i: [jnp.tile(x, (2, 1, 3)), *jnp.unstack(x, axis=1)],
    "gathers": lambda x, i: [x[:, i], x[i, :, i[::-1]], jnp.take_along_axis(x, i[:, None], 2), jnp.take(x, i, 1)],
    "scatter": lambda x, i: [x[0].at[ROWS].add(x[1].T @ x[0], mode="promise_in_bounds")],
    "many-axes": lambda x, i: [jnp.where(x[..., None, None, None] > x, x / 2, -x).swapaxes(1, 4).max(2)],
    "not-computed": lambda x, i: [x, x, jnp.arange(3)],
}


@pytest.mark.thorough
@pytest.mark.parametrize("kernels", [OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES])
@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_of_other_modules(name, kernels):
    def program(inputs):
        return {str(number): each for number, each in enumerate(OPERATIONS[name](inputs["x"], inputs["i"]))}

    inputs = {"x": np.random.default_rng(0).standard_normal((2, 3, 4), np.float32)}
    inputs["i"] = np.int32([[1, -3, 5, 2], [-7, 0, 3, 1]])  # Some are out of bounds as indices.
    content = litert.converted(program, jax.tree.map(np.zeros_like, inputs), metadata={})
    found = Interpreter(model_content=content, experimental_op_resolver_type=kernels).get_signature_runner()(**inputs)
    for key, expected in jax.jit(program)(inputs).items():
        assert found[key].dtype == expected.dtype and found[key].shape == (expected.shape or (1,))
        assert_allclose(found[key], expected, rtol=1e-5, atol=1e-6, err_msg=key)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("function", "words"),
    [
        (jnp.sort, "the operation sort"),
        (lambda x: jnp.float32(jnp.int32(x) & 1), "the bits of integers"),
        (lambda x: x.at[0].add(1), "scattering"),
        (lambda x: lax.reduce_window(x, -np.inf, lax.max, (2,), (1,), "SAME"), "the operation reduce_window"),
        (lambda x: lax.scan(lambda total, each: (total + each, total), 0.0, x)[1], "the operation scan"),
    ],
)
def test_what_has_no_rule_is_named_and_leaves_no_file(function, words):
    network = bx.Network(torso=lambda spec, key: eqx.nn.Lambda(function))
    policy = learner_and_actor(bx.PPO(network=network), Counter)[0].policy
    with pytest.raises(bx.BellmaxError, match=f"cannot convert.*{words}"):
        policy.export("policy.tflite")
    assert not list(Path().iterdir())


@pytest.mark.thorough
def test_the_trigger_and_the_command_quietly_write_one_file_of_builtin_operators(capfd):
    agent = bx.PPO(network=SMALL, rollout_steps=8, epochs=1)
    triggers = [bx.Export(16, format="tflite")]
    run = bx.train(agent, "CartPole-v1", steps=16, num_envs=2, run_dir="run", triggers=triggers, progress=False)
    capfd.readouterr()
    main(["export", "run", "--out", "policy.tflite"])
    printed = capfd.readouterr()
    assert "observation: float32[1, 4]" in printed.out and not printed.err
    content = Path("policy.tflite").read_bytes()
    assert content == Path(f"run/exports/{run.steps}.tflite").read_bytes()
    model = schema.ModelT.InitFromPackedBuf(content)
    assert model.description == b"bellmax_policy_v1"
    names = {number: name for name, number in vars(schema.BuiltinOperator).items()}
    assert not any(names[code.builtinCode].startswith(("CUSTOM", "STABLEHLO")) for code in model.operatorCodes)
    start = np.frombuffer(content, np.uint8).ctypes.data
    assert {(buffer.data.ctypes.data - start) % 16 for buffer in model.buffers[1:]} == {0}


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(bx.BellmaxError, match="'litert' extra"):
        bx.train(bx.PPO(network=SMALL), Counter, steps=10**9, run_dir="run", triggers=[bx.Export(1, format="tflite")])

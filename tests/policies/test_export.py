"""Single, batched, loaded and exported policies act alike."""

import json
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
import pytest
from environments import Counter
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from helpers import SMALL, learner_and_actor, random_steps, runner, scrambled, small

import bellmax as bx
from bellmax.data import spaces
from bellmax.envs import RandomEnv

NESTED = Dict(arm=Tuple([Box(-9, 9, (2,)), Discrete(4, start=1)]), wide=Box(0, 9, (70,), np.int32))
MIXED = Dict(tool=MultiDiscrete([3, 2], start=[-1, 5]), force=Box(10, 20, ()), free=Box(-np.inf, np.inf, (2,)))
QUANTITIES = Dict(wide=Box(-20, 280, (2,), np.int32), label=Discrete(3), narrow=Box(0, 30, (), np.int64))
CASES = {
    "ppo": (bx.PPO(network=small("lstm", frames=2), squash=True), NESTED, MIXED),
    "sac": (bx.SAC(network=small("gru", layer_norm=True)), NESTED, MIXED),
    "reinforce": (bx.REINFORCE(network=SMALL), Box(0, 255, (36, 36, 1), np.uint8), Box(-2, 2, (2,))),
    "dqn": (bx.DQN(network=SMALL), Discrete(1000), MultiDiscrete([3, 4])),
    "c51": (bx.C51(network=SMALL, atoms=5), Box(-1, 1, (3,)), MultiDiscrete([3, 2])),
    "ppo-quantities": (bx.PPO(network=SMALL), Box(-1, 1, (3,)), QUANTITIES),
    "dqn-quantities": (bx.DQN(network=SMALL), Box(-1, 1, (3,)), QUANTITIES),
    "td3": (bx.TD3(network=small("gru")), Box(-1, 1, (3,), np.float64), Box(0, 1, (2,))),
    "ddpg": (bx.DDPG(network=SMALL), Box(-1, 1, ()), Box(0, 1, (1,))),
}


def assert_alike(leaf, found, expected):
    """Within 1e-5 of the action's range, or of 1 where it has none."""
    span = max(leaf.high) - min(leaf.low)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5 * (span if np.isfinite(span) else 1))


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", CASES)
def test_every_form_of_a_policy_acts_alike(name):
    agent, observed, acted = CASES[name]
    masked, replay = not isinstance(acted, Box), bx.Replay(capacity=50) if hasattr(agent, "n_step") else None
    envs = bx.make_envs(lambda: RandomEnv(observed, acted, masked=masked, max_episode_steps=4), num_envs=3)
    policy, spec = scrambled(bx.Learner(agent, envs.spec, replay=replay).policy, 0.2), envs.spec
    policy.save("p.policy")
    loaded, exports = bx.load_policy("p.policy"), {}
    for path in ("p.stablehlo", "p.onnx"):
        loaded.export(path)
        blank = jax.tree.leaves(policy._engine.function.blank_state(3))
        exports[runner(path)[0]] = {f"state.{index}": leaf for index, leaf in enumerate(blank)}

    steps, state, alone, seen = random_steps(envs, 12), None, None, set()
    for row in range(12):
        step, legal = steps[row], spec.unpack(steps[row].mask)
        actions, state = policy.act_batch(step.observation, state, first=step.first, mask=legal)
        single, alone = loaded.act(
            step[0].observation, None if step.first[0] else alone, mask=legal[0] if masked else None
        )
        expected = dict(zip(spaces.paths(spec.action, "action"), spec.action.flatten(actions), strict=True))
        for (leaf, one), batch in zip(spaces.pairs(spec.action, single), expected.values(), strict=True):
            assert_alike(leaf, one, batch[0])
        inputs = dict(
            zip(spaces.paths(spec.observation, "observation"), spec.observation.flatten(step.observation), strict=True)
        )
        for call, memory in exports.items():
            outputs = call(
                inputs | memory | ({"first": step.first} if memory else {}) | ({"action_mask": legal} if masked else {})
            )
            memory.update({key: np.asarray(outputs[f"next_{key}"]) for key in memory})
            for leaf, (key, value) in zip(spec.action.leaves, expected.items(), strict=True):
                assert_alike(leaf, outputs[key], value)
        seen.add(str(actions))
    assert len(seen) > 6


ALONE = """
import json, sys
sys.modules["bellmax"] = sys.modules["equinox"] = None
import jax, numpy as np
call = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read())).call
print(json.dumps(call(dict(np.load("inputs.npz")))["action"].tolist()))
"""


@pytest.mark.thorough
def test_two_masked_choices_among_65536_are_exported_on_a_trigger_and_run_alone():
    class Mine(eqx.Module):
        layer: eqx.nn.Linear

        def __call__(self, features):
            return jax.numpy.sin(self.layer(features))

    network = bx.Network(torso=lambda spec, key: Mine(eqx.nn.Linear(spec.shape[0], 4, key=key)))
    env = bx.Env(
        RandomEnv,
        args={"observation_space": Box(-1, 1, (3,)), "action_space": MultiDiscrete([65536] * 2), "masked": True},
    )
    agent = bx.PPO(network=network, rollout_steps=8, epochs=1)
    run = bx.train(agent, env, steps=30, num_envs=2, run_dir="run", triggers=[bx.Export(15)], progress=False)
    rng = np.random.default_rng(0)
    observation, mask = rng.uniform(-1, 1, (5, 3)).astype(np.float32), rng.random((5, 2 * 65536)) < 1e-4
    np.savez("inputs.npz", observation=observation, action_mask=mask)
    printed = subprocess.check_output([sys.executable, "-c", ALONE, f"run/exports/{run.steps}.stablehlo"])
    actions = np.array(json.loads(printed))
    assert (actions == run.policy.act_batch(observation, mask=mask)[0]).all()
    assert np.take_along_axis(mask, actions + np.array([0, 65536]), 1).all()
    assert len(list(Path("run/exports").glob("*.policy"))) == 2


def test_a_wrong_export_is_refused_before_it_costs_anything():
    with pytest.raises(bx.BellmaxError, match=r"\.stablehlo, \.onnx or \.tflite"):
        learner_and_actor(bx.PPO(network=SMALL), Counter)[0].policy.export("policy.pb")
    with pytest.raises(bx.BellmaxError, match="run_dir"):
        bx.train(bx.PPO(network=SMALL), Counter, steps=10**9, triggers=[bx.Export(10**8)])

"""Many arrays of one kind are handled as one, and the user still sees each by its key."""

import re

import jax
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, assert_same, learner_and_actor, runner, saved, scrambled, small
from tasks import Quiz

import bellmax as bx
from bellmax.envs import RandomEnv
from bellmax.networks.encoders import Encoder
from bellmax.networks.rules import with_rules


def many(name, space, count=20):
    return {f"{name}{index:02}": space(index) for index in range(count)}


MIXED = Dict(
    many("float", lambda index: Box(-1, 1, (index % 3,) * (index % 3), np.float64))
    | many("count", lambda index: Box(-index, index + 1, (2,), np.int16))
    | {"deep": Dict(many("label", lambda index: Discrete(3, start=index))), "alone": Discrete(5)}
)


class Sensors(Quiz):
    """Of 40 readings, each in units of its own, one tells the answer."""

    def __init__(self, odd=lambda answer: 1e6 + 1e3 * answer):
        super().__init__()
        self.observation_space = Dict(many("s", lambda _: Box(-np.inf, np.inf, (), np.float64), 40))
        self.odd = odd

    def reset(self, *, seed=None, options=None):
        super(Quiz, self).reset(seed=seed)
        self.answer = int(self.np_random.integers(4))
        self.shown = many("s", lambda index: np.array(self.np_random.random() * 2.0**index), 40)
        self.shown["s17"] = np.array(self.odd(self.answer), np.float64)
        return self.shown, {}


def test_joined_arrays_give_the_features_that_they_give_apart():
    envs = bx.make_envs(lambda: RandomEnv(MIXED, Discrete(2)), num_envs=3)
    observation = envs.reset(seed=0).observation
    joined, apart = (with_rules(envs.spec, SMALL, joins=joins) for joins in (True, False))
    assert [len(spec.inputs.observation.leaves) for spec in (joined, apart)] == [4, 61]

    def features(spec):
        encode = jax.jit(lambda seen: Encoder(SMALL, spec, jax.random.key(0))(seen, (3,)).pooled)
        return sorted(map(tuple, np.asarray(encode(spec.joins(observation))).T))

    np.testing.assert_allclose(features(joined), features(apart), atol=1e-6)


@pytest.mark.thorough
def test_the_programs_do_not_grow_with_the_keys():
    def shapes(count):
        observed = Dict(many("k", lambda _: Box(0, 1, (2,)), count))
        learner, _ = learner_and_actor(bx.DQN(network=SMALL), lambda: RandomEnv(observed, Discrete(2)))
        return len(saved(learner, "state/")) + len(saved(learner, "replay/ring/rows."))

    assert shapes(300) == shapes(17) < shapes(16)


@pytest.mark.thorough
@pytest.mark.long
def test_the_one_key_that_matters_is_found():
    run = bx.train(bx.PPO(rollout_steps=64, learning_rate=3e-3), Sensors, steps=8_000, progress=False)
    assert bx.evaluate(run.policy, Sensors, episodes=50).returns.mean() > 0.85


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize(
    "agent",
    [
        bx.DQN(network=small(frames=2), warmup_steps=8, batch_size=8, rollout_steps=1),
        pytest.param(bx.PPO(network=small("gru", frames=2), rollout_steps=4), marks=pytest.mark.thorough),
        pytest.param(bx.LinUCB(), marks=pytest.mark.thorough),
    ],
    ids=["dqn", "ppo", "linucb"],
)
def test_such_a_run_resumes_saves_and_exports(agent):
    env = bx.Env(lambda: RandomEnv(MIXED, Discrete(3)))
    options = {"steps": 40, "num_envs": 2, "run_dir": "run", "checkpoint_every": 16, "progress": False}
    run = bx.train(agent, env, **options)
    max(run.run_dir.glob("checkpoints/*")).unlink()
    assert_same(bx.train(agent, env, resume=True, **options).policy, run.policy)

    scrambled(run.policy).save("p.policy")
    policy = bx.load_policy("p.policy")
    policy.export("p.stablehlo")
    observation = bx.make_envs(env, num_envs=30).reset(seed=0).observation
    action, state = policy.act_batch(observation)
    named = {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(observation)
    }
    inputs = {f"observation.{path}": leaf for path, leaf in named.items()}
    if memory := {f"state.{index}": np.asarray(leaf) for index, leaf in enumerate(jax.tree.leaves(state))}:
        inputs |= {"first": np.ones(30, bool), **memory}
    np.testing.assert_array_equal(runner("p.stablehlo")[0](inputs)["action"], action)


@pytest.mark.thorough
def test_it_combines_with_a_set_an_encoder_and_replay_on_the_host():
    observed = Dict(many("k", lambda _: Box(0, 1, (2,))) | {"things": Box(0, 1, (3, 2))})
    declared = {"sets": {"things": bx.Set()}, "choices": {"action": bx.Choice(among="things")}}
    network = small(encoders={"k03": lambda spec, key: lambda x: x[:1]})
    agent, replay = bx.DQN(network=network, warmup_steps=8, batch_size=8), bx.Replay(capacity=99, host=True)
    env = bx.Env(lambda: RandomEnv(observed, Discrete(3)), **declared)
    policy = bx.train(agent, env, steps=30, replay=replay, progress=False).policy
    assert policy._engine.function.model.spec.inputs.observation.keys == ("k03", "things", "<joined 0>")
    assert policy.values({**observed.sample(), "things": np.ones((7, 2))}).shape == (7,)


@pytest.mark.thorough
def test_messages_name_the_key():
    agent = bx.PPO(network=SMALL, rollout_steps=8)
    with pytest.raises(bx.BellmaxError, match=re.escape('observation["s17"] has reached 1e+30')):
        bx.train(agent, lambda: Sensors(lambda answer: 1e30 * (answer > 0)), steps=99, progress=False)
    run = bx.train(agent, lambda: Sensors(lambda answer: 1e9 + answer), steps=2_000, progress=False)
    assert any('observation["s17"] has a number' in str(finding) for finding in run.findings)

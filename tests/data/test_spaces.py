"""Any space works, and what an environment returns is checked."""

import gymnasium as gym
import jax
import numpy as np
import pytest
from environments import Counter, Scripted
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Text, Tuple
from helpers import SMALL, learner_and_actor, random_steps, small
from hypothesis import given, settings
from hypothesis import strategies as st

import bellmax as bx
from bellmax.data import spaces
from bellmax.data.actions import ActionLayout
from bellmax.data.experience import Sample
from bellmax.data.specs import EnvSpec
from bellmax.envs import RandomEnv

SHAPES = st.sampled_from([(), (1,), (3,), (2, 2)])


@st.composite
def arrays(draw):
    shape, rng = draw(SHAPES), np.random.default_rng(draw(st.integers(0, 99)))
    start, size = rng.integers(-5, 5, shape), rng.integers(1, 5, shape)
    floats, low = draw(st.sampled_from([np.float16, np.float32, np.float64])), rng.normal(size=shape)
    choices = [
        Discrete(int(size.flat[0]), start=int(start.flat[0])),
        MultiDiscrete(np.atleast_1d(size), start=np.atleast_1d(start)),
        MultiBinary(shape or 2),
        Box(np.asarray(start), np.asarray(start + size), dtype=draw(st.sampled_from([np.int8, np.int32, np.int64]))),
        Box(0, 2**40, shape, np.int64),
        Box(-(2**30), 2**31 - 1, shape, np.int32),
        Box(np.asarray(low, floats), np.asarray(low + size, floats), dtype=floats),
        Box(0.1, 0.1 + 1e-12, shape, np.float64),
        Box(-np.inf, np.inf, shape),
        Box(3, np.inf, shape),
    ]
    return draw(st.sampled_from(choices))


def nests(parts):
    return st.lists(parts, min_size=1, max_size=3).map(Tuple) | st.dictionaries(
        st.sampled_from("zyx"), parts, min_size=1
    ).map(lambda parts: Dict(list(parts.items())))


SPACES = st.recursive(arrays(), nests, max_leaves=6)


@given(SPACES, st.sampled_from([0.3, 5, 1e12]))
@settings(max_examples=300)
def test_every_sample_decodes_to_a_member(space, spread):
    spec, rng = spaces.from_gymnasium(space, "action"), np.random.default_rng(0)
    layout = ActionLayout(spec)
    amounts = spread * rng.standard_normal(layout.amounts, np.float32)
    sample = Sample(rng.integers(np.array(layout.sizes, int)).astype(np.int32), amounts)
    action = layout.to_env_dtype(layout.decode(sample, np))
    assert space.contains(spec.unflatten([leaf.member(value) for leaf, value in spaces.pairs(spec, action)]))
    assert (layout.encode(action, (), np).discrete == sample.discrete).all()
    assert spaces.from_json(spaces.to_json(spec), "action") == spec


@pytest.mark.thorough
@pytest.mark.long
@given(st.tuples(SPACES, SPACES).map(Tuple), st.tuples(SPACES, SPACES).map(Tuple), st.booleans())
@settings(max_examples=5)
def test_training_on_random_nested_spaces_acts_inside_space_and_mask(observed, acted, squash):
    """RandomEnv raises on any action that is outside its space or masked out."""
    masked = bool(ActionLayout(spaces.from_gymnasium(acted, "action")).sizes)
    env = bx.Env(RandomEnv, args={"observation_space": observed, "action_space": acted, "masked": masked})
    agent = bx.PPO(network=SMALL, rollout_steps=16, epochs=1, squash=squash)
    policy = bx.train(agent, env, steps=100, num_envs=2, progress=False).policy
    by_hand = RandomEnv(**env.args)
    observation, info = by_hand.reset(seed=0)
    action, _ = policy.act(observation, mask=info.get("action_mask"))
    assert acted.contains(action)
    by_hand.step(action)


def test_starts_are_honoured_in_warm_up_training_and_export():
    agent = bx.DQN(network=SMALL, warmup_steps=60, epsilon=0.5)
    env = bx.Env(RandomEnv, args={"observation_space": Discrete(19, start=2), "action_space": Discrete(3, start=-1)})
    learner, actor = learner_and_actor(agent, env, replay=bx.Replay(capacity=500))
    for _ in range(2):
        rollout = actor.run(learner.collect_policy, length=50)
        assert set(rollout.action.ravel()) == {-1, 0, 1} and rollout.action.dtype == np.int64
        assert learner.learn(rollout)["updates"] > 0
    learner.policy.export("p.stablehlo")
    exported = jax.export.deserialize(bytearray(np.fromfile("p.stablehlo", np.uint8))).call
    actions = [learner.policy.act(label)[0] for label in range(2, 21)]
    assert exported({"observation": np.arange(2, 21, dtype=np.int32)})["action"].tolist() == actions
    assert type(actions[0]) is np.int64 and set(actions) <= {-1, 0, 1}


def test_the_loss_scores_the_unclipped_sample():
    agent = bx.PPO(network=SMALL, initial_log_std=0)
    learner, actor = learner_and_actor(agent, lambda: RandomEnv(Box(0, 1), Box(0, 1e-3, (1,))))
    rollout = actor.run(learner.collect_policy, length=100)
    drawn = rollout.sample.continuous[..., 0]
    assert np.abs(drawn).max() > 1.5 and rollout.action.max() == np.float32(1e-3)
    np.testing.assert_allclose(rollout.log_prob, -(drawn**2) / 2 - np.log(np.sqrt(2 * np.pi) * 5e-4), atol=0.1)


def test_a_squashed_mean_of_zero_is_the_middle_of_the_range():
    class Paid(Counter):
        action_space = Box(0, 10, ())

        def step(self, action):
            return np.float32([0]), action, True, False, {}

    learner, actor = learner_and_actor(bx.PPO(network=SMALL, squash=True, initial_log_std=-30), Paid)
    assert (actor.run(learner.collect_policy, length=4).action == 5).all()
    assert (bx.evaluate(learner.policy, Paid).returns == 5).all()
    learner.policy.export("p.stablehlo")
    exported = jax.export.deserialize(bytearray(np.fromfile("p.stablehlo", np.uint8))).call
    assert exported({"observation": np.zeros((1, 1), np.float32)})["action"] == 5


@pytest.mark.parametrize("space", [Text(5), Sequence(Discrete(2)), Graph(Box(0, 1), None)])
def test_a_space_of_no_fixed_size_is_refused_by_its_path(space):
    path = r'observation\["a"\]\[1\] is a ' if isinstance(space, Text) else r'"a.1": Set\(limit=N\)'
    with pytest.raises(bx.BellmaxError, match=path + ".*FilterObservation"):
        EnvSpec.of(Dict(a=Tuple([Discrete(2), space])), Discrete(2))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (Box(0, 1, (3,)), np.float32([1]), r"must have shape \(3,\), but has \(1,\)"),
        (Box(0, 1, (3,)), np.float32([1, np.nan, 0]), "must be finite, but holds nan"),
        (Box(0, 1, (1,)), [np.inf], "must be finite, but holds inf"),
        (Box(0, 1, (1,)), None, "must be numbers"),
        (Box(0, 255, (1,), np.uint8), np.array([300]), "must be uint8"),
        (Discrete(3), 3, "must be choice from 0 to 2"),
        (Discrete(3), 0.5, "must be choice"),
        (Discrete(3), ..., "is missing"),
    ],
)
def test_a_wrong_observation_names_environment_step_and_key(space, value, message):
    class Wrong(gym.ObservationWrapper):
        def observation(self, count):
            if count[0] < 2:
                return {"lidar": space.sample()}
            return {} if value is ... else {"lidar": value}

    def make():
        env = Wrong(Counter())
        env.observation_space = Dict(lidar=space)
        return env

    with pytest.raises(bx.BellmaxError, match=rf'Environment 0, step 2: observation\["lidar"\] {message}'):
        random_steps(bx.make_envs(make, num_envs=2), 3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o, r, *rest: (o, float("nan"), *rest), "reward must be finite"),
        (lambda o, r, *rest: (o, [1, 2], *rest), r"reward must be one number, but is \[1, 2\]"),
        (lambda o, r, *rest: (o, None, *rest), "reward must be one number, but is None"),
        (lambda o, r, *rest: (o, r), r"step must return \(observation, reward"),
        (lambda *result: (*result[:4], {"action_mask": [1, 1]}), "not from reset"),
    ],
)
def test_a_wrong_step_is_named(change, message):
    with pytest.raises(bx.BellmaxError, match=f"Environment 0, step 2: .*{message}"):
        random_steps(bx.make_envs(lambda: Scripted(change)), 3)


def test_loose_values_are_accepted_copied_and_matched_by_key():
    class Loose(Counter):
        observation_space = Dict(a=Box(0, 9, (2,)), b=Box(0, 9, ()), c=Box(0, 9, (1,)))
        reused = np.zeros(1)

        def reset(self, **options):
            return {"c": self.reused, "b": 0, "a": (0, 0)}, super().reset(**options)[1]

        def step(self, action):
            super().step(action)
            self.reused += 1
            return {"c": self.reused, "extra": "text", "b": 2.5, "a": [self.count, 3]}, np.int8(1), np.False_, 0, {}

    observation = random_steps(bx.make_envs(Loose), 2)[:, 0].observation
    assert jax.tree.map(np.ndarray.tolist, observation) == {
        "a": [[0, 0], [1, 3], [2, 3]],
        "b": [0, 2.5, 2.5],
        "c": [[0], [1], [2]],
    }


def test_act_never_guesses_a_rank():
    learner, _ = learner_and_actor(bx.PPO(network=small("gru")), Counter)
    policy = learner.collect_policy
    with pytest.raises(bx.BellmaxError, match=r"shape \(1,\), but has \(4, 1\)"):
        policy.act(np.zeros((4, 1)))
    actions, state = policy.act_batch(np.zeros((400, 1)), seed=2**40)
    assert (actions == policy.act_batch(np.zeros((400, 1)), seed=2**40)[0]).all()
    assert (actions != policy.act_batch(np.zeros((400, 1)), seed=0)[0]).any()
    assert (policy.act_batch(np.zeros((400, 1)))[0] != policy.act_batch(np.zeros((400, 1)))[0]).any()
    with pytest.raises(bx.BellmaxError, match="state must be"):
        policy.act([0], state)

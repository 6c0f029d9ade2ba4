import equinox as eqx
import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from environments import Masked
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import SMALL, learner_and_actor, random_steps

import bellmax as bx
from bellmax.data import masks, spaces
from bellmax.envs import RandomEnv


@pytest.mark.parametrize("convention", ["observation", "info", "method"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_masks_are_found(convention, mode):
    def make():
        return gym.wrappers.TimeLimit(Masked(convention), 4)

    envs = bx.make_envs(SyncVectorEnv([make] * 2, autoreset_mode=mode) if mode else make, num_envs=2)
    steps = random_steps(envs, 12)
    assert (envs.spec.unpack(steps.mask)[~steps.last] == [False, True, False, True]).all()
    assert [leaf.shape for leaf in envs.spec.observation.leaves] == [(2,)]


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize(("silent", "message"), [("reset", "not from reset"), ("step", "is missing")])
def test_a_mask_in_info_must_come_from_both_reset_and_step(vector, silent, message):
    def make():
        env, method = Masked("info"), getattr(Masked, silent)
        setattr(env, silent, lambda *action, **options: (*method(env, *action, **options)[:-1], {}))
        return env

    envs = bx.make_envs(SyncVectorEnv([make]) if vector else make)
    envs.reset(0)
    with pytest.raises(bx.BellmaxError, match=message):
        envs.step(np.array([1]))


def test_a_mask_in_the_observation_survives_normalization():
    env = bx.Env(Masked, args={"key": "legal"}, mask_key="legal")
    policy = bx.train(bx.PPO(network=SMALL, rollout_steps=32), env, steps=3000, progress=False).policy
    assert policy.act({"x": [0, 0], "legal": [0, 1, 0, 1]})[0] == 3
    assert policy.act({"x": [0, 0], "legal": [0, 0, 1, 0]})[0] == 2


PAIR, UNEVEN = MultiDiscrete([2, 2]), MultiDiscrete([2, 3])
NESTED = Dict([("z", Discrete(2)), ("push", Box(0, 1)), ("a", Discrete(3))])


@pytest.mark.parametrize(
    ("space", "mask", "expected"),
    [
        (UNEVEN, [1, 0, 0, 1, 1], "10011"),
        (UNEVEN, ([1, 0], np.int8([0, 1, 1])), "10011"),
        (UNEVEN, np.array([[1, 0, 0], [0, 1, 1]]), "10011"),
        (PAIR, np.array([[1.0, 0], [0, 1]]), "1001"),
        (MultiDiscrete([[2, 2], [1, 2]]), (([1, 0], [0, 1]), ([1], [1, 1])), "1001111"),
        (NESTED, {"a": [0, 1, 1], "z": [1, 0]}, "10011"),
        (NESTED, {"a": [0, 1, 1]}, "11011"),
        (NESTED, [1, 0, 0, 1, 1], "10011"),
        (Tuple([Discrete(2), Box(0, 1), PAIR]), ([0, 1], None, ([1, 0], [0, 1])), "011001"),
        (Tuple([Discrete(2), Box(0, 1)]), [0, 1], "01"),
    ],
)
def test_every_form_of_mask(space, mask, expected):
    legal = masks.read(spaces.from_gymnasium(space, "action"), mask)
    assert "".join(str(int(flag)) for flag in legal) == expected


@pytest.mark.parametrize(
    ("space", "mask", "message"),
    [
        (UNEVEN, [1, 0, 1], "5 in all"),
        (UNEVEN, ([1, 0, 1], [1, 1]), r"\[2, 3\]"),
        (UNEVEN, [0, -np.inf, 0, 0, 0], "1 for legal"),
        (NESTED, {"b": [1, 1]}, "key 'b'"),
    ],
)
def test_a_wrong_mask_is_named(space, mask, message):
    with pytest.raises(bx.BellmaxError, match=message):
        masks.read(spaces.from_gymnasium(space, "action"), mask)


def test_an_empty_mask_is_a_fault_only_where_one_must_act():
    class Cornered(Masked):
        def __init__(self, at):
            super().__init__("method")
            self.action_masks = lambda: self.mask * (self.count != at)

    learner, actor = learner_and_actor(bx.PPO(network=SMALL), lambda: Cornered(at=5))
    assert np.isfinite(list(learner.learn(actor.run(learner.collect_policy, length=32)).values())).all()
    with pytest.raises(bx.BellmaxError, match=r"Environment 0, step 3: .*allows nothing"):
        random_steps(bx.make_envs(lambda: Cornered(at=3)), 5)
    with pytest.raises(bx.BellmaxError, match="Pass mask="):
        learner.policy.act([0, 0])


@pytest.mark.parametrize(
    "options", [{"epsilon": 1, "warmup_steps": 0}, {"epsilon": 0}, {"temperature": 1e4, "warmup_steps": 0}]
)
def test_exploring_is_uniform_over_the_legal_actions(options):
    learner, actor = learner_and_actor(bx.DQN(network=SMALL, **options), Masked, 8, replay=bx.Replay(capacity=100))
    rollout = actor.run(learner.collect_policy, length=300)
    actions = rollout.action[rollout.valid]
    np.testing.assert_allclose(np.bincount(actions) / len(actions), [0, 0.5, 0, 0.5], atol=0.04)


@pytest.mark.thorough
@pytest.mark.long
def test_dqn_learns_two_masked_choices_among_65536():
    class Sites(gym.Env):
        observation_space, action_space = Box(0, 1, (1,)), MultiDiscrete([65536, 65536])
        open = np.array([[9, 40_000, 65_535], [0, 77, 30_000]])

        def action_masks(self):
            return [np.isin(np.arange(65536), sites) for sites in self.open]

        def reset(self, *, seed=None, options=None):
            return [1], {}

        def step(self, action):
            assert (self.open == action[:, None]).any(1).all()
            return [1], np.sum(action == [65_535, 77]), True, False, {}

    agent = bx.DQN(network=bx.Network(hidden=()), batch_size=8, n_step=1, warmup_steps=32, learning_rate=0.03)
    run = bx.train(
        agent, Sites, steps=200, num_envs=4, replay=bx.Replay(capacity=400, prioritized=True), progress=False
    )
    assert bx.evaluate(run.policy, Sites, episodes=1).returns[0] == 2
    assert run._loop.learner.source.store.nbytes < 400 * 17_000  # one bit for each choice


class Constant(eqx.Module):
    outputs: jax.Array

    def __call__(self, features):
        return self.outputs


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("kind", "options"), [(bx.DQN, {"double": False}), (bx.DQN, {}), (bx.DQN, {"n_step": 3}), (bx.C51, {})]
)
def test_targets_obey_the_next_mask(kind, options):
    outputs = jnp.array([1.0, 100, 2])
    if kind is bx.C51:  # one atom for each whole number
        options, outputs = (
            {"atoms": 101, "min_return": 0, "max_return": 100},
            50 * jax.nn.one_hot(outputs.astype(int), 101).T.ravel(),
        )
    network = bx.Network(hidden=(), head=lambda *_: Constant(outputs))
    agent = kind(network=network, **{"gamma": 0.9, "n_step": 1, "dueling": False, **options})
    spec = bx.make_envs(lambda: RandomEnv(Box(0, 1), Discrete(3), masked=True)).spec
    learner = bx.Learner(agent, spec, replay=bx.Replay(capacity=10))
    window = spec.blank_rollout(agent.n_step, 1, {"policy": ()})
    window.steps.first[1], window.steps.truncated[1], window.steps.mask[1] = False, True, np.packbits([1, 0, 1])
    batch, state = (
        learner._engine.update.batch(learner._engine.state.statistics, window, jnp.ones(1)),
        learner._engine.state.agent,
    )
    errors = agent.update(state, batch, learner._engine.state.clock, None)[2]
    if kind is bx.DQN:
        assert errors.item() + 1 == pytest.approx(1.8)
    else:  # 1.8 is 0.2 on the predicted atom 1, and 0.8 on atom 2, whose log-probability is -50
        assert errors.item() == pytest.approx(0.2 * np.log(0.2) + 0.8 * (np.log(0.8) + 50), rel=1e-4)

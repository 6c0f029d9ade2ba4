"""Memory, frames, default encoders and the user's own modules."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from environments import Counter, Cue
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import learner_and_actor, saved, scrambled, small, trajectories_of
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.data import spaces
from bellmax.data.specs import EnvSpec
from bellmax.envs import RandomEnv
from bellmax.networks.encoders import Encoder, Image, Labels, Numbers
from bellmax.networks.rules import with_rules
from bellmax.networks.trunk import Inputs, Trunk


def spec_of(space):
    return EnvSpec.of(space, Discrete(2))


def noise():
    return RandomEnv(Box(-3, 3, (3,)), Discrete(3), max_episode_steps=30)


@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_one_episode_does_not_reach_the_next(memory):
    trunk = Trunk("policy", small(memory), spec_of(Box(-1, 1, (2,))), jax.random.key(0))
    first, carry = jnp.array([1, 0, 0, 1, 0, 0], bool)[:, None], jax.tree.map(lambda x: x[None], trunk.initial_carry())
    observation = jax.random.normal(jax.random.key(1), (6, 1, 2))
    before, after = (trunk(Inputs(x, first, {"policy": carry})) for x in (observation, observation.at[0].add(1)))
    assert (before[3:] == after[3:]).all() and (before[2] != after[2]).any()


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("network", [small("lstm"), small("gru", frames=3)])
def test_ppo_ratios_are_one_on_a_rollout_that_starts_mid_episode(network):
    learner, actor = learner_and_actor(
        bx.PPO(network=network, learning_rate=0, sequence_length=4, epochs=1, clip=1e-5), noise
    )
    networks = learner._engine.state.agent.networks
    networks = networks._replace(model=networks.model._replace(actor=scrambled(learner.policy)._engine.function.model))
    engine = learner._engine
    engine.load(engine.state._replace(agent=engine.state.agent._replace(networks=networks)))
    learner.learn(actor.run(learner.collect_policy, length=10))
    rollout = actor.run(learner.collect_policy, length=10)
    assert not rollout.steps.first[0].all() and np.ptp(rollout.log_prob) > 1
    assert learner.learn(rollout)["clip_share"] == 0


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("network", [small("lstm"), small("gru", frames=3), small(frames=4)])
def test_values_from_replay_are_those_seen_when_acting(network):
    still = {"learning_rate": 0, "normalize_observations": False, "warmup_steps": 10**6}
    agent = bx.DQN(network=network, sequence_length=3, burn_in=2, n_step=2, **still)
    learner, actor = learner_and_actor(agent, noise, replay=bx.Replay(capacity=100))
    model, seen = learner.policy._engine.function.model, {}
    for _ in range(8):
        rollout = actor.run(learner.collect_policy, length=10)
        learner.learn(rollout)
        steps = rollout.steps
        inputs, _ = learner._engine.state.statistics.preprocessor(steps.observation, steps.first, rollout.history)
        values = model(Inputs(inputs, steps.first, jax.tree.map(lambda x: x[0], rollout.carry)), None).scores
        seen |= dict(zip(steps.observation[..., 0].ravel().tolist(), np.asarray(values).reshape(-1, 3), strict=True))
    window, _, weights = learner._engine.source.store.draw(50)
    batch, context = (
        learner._engine.update.batch(learner._engine.state.statistics, window, weights),
        learner._engine.source.store.ring.context,
    )
    names = np.asarray(window.steps.observation[context:, :, 0])
    checks = [
        (batch.inputs, names, batch.valid),
        (
            batch.next_inputs,
            np.take_along_axis(names, np.asarray(batch.next_inputs.wanted), 0),
            batch.valid & (batch.discount > 0),
        ),
    ]
    for inputs, rows, wanted in checks:
        values = np.asarray(model(inputs, None).scores)[..., 0, :]
        assert wanted.sum() > 30
        assert_allclose(values[wanted], [seen[name] for name in rows[: len(values)][wanted].tolist()], atol=1e-5)


def test_frames_are_the_last_observations_of_the_same_episode():
    learner, actor = learner_and_actor(
        bx.PPO(network=small(frames=3), normalize_observations=False), Counter, num_envs=1
    )
    actor.run(learner.collect_policy, length=2)
    rollout = actor.run(learner.collect_policy, length=4)
    stacks = trajectories_of(learner, rollout).observation
    assert stacks[:, 0, :, 0].tolist() == [[0, 1, 2], [1, 2, 3], [2, 3, 4], [0, 0, 0], [0, 0, 1]]


class Ticker(eqx.Module):
    """A memory that counts up from 7."""

    def initial_carry(self):
        return jnp.array([7.0])

    def __call__(self, features, carry):
        return carry, carry + 1


class LastFeature(eqx.Module):
    def __call__(self, features):
        return features[-1:] / 100


def test_a_non_zero_initial_carry_starts_every_episode():
    class Paid(Counter):
        action_space = Box(-1, 1, (1,))

        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, action[0], *rest

    network = bx.Network(hidden=(), memory=lambda spec, key: Ticker(), head=lambda spec, outputs, key: LastFeature())
    learner, actor = learner_and_actor(
        bx.PPO(network=network, sequence_length=3, initial_log_std=-20), Paid, num_envs=1
    )
    rollout = actor.run(learner.collect_policy, length=9)
    assert_allclose(rollout.action[rollout.valid][:, 0], [0.07, 0.08, 0.09, 0.10] * 2, atol=1e-6)
    trajectories = trajectories_of(learner, rollout)
    values = learner._engine.state.agent.networks.model.critic(trajectories.inputs)
    assert_allclose(values[:, 0], [0.07, 0.08, 0.09, 0.10, 0.11] * 2, atol=1e-6)
    assert_allclose(bx.evaluate(learner.policy, Paid, episodes=3, num_envs=1).returns, 0.34, atol=1e-6)
    learner.policy.export("p.stablehlo")
    with open("p.stablehlo", "rb") as file:  # noqa: PTH123
        call = jax.export.deserialize(bytearray(file.read())).call
    inputs = {
        "observation": np.zeros((2, 1), np.float32),
        "first": np.array([True, False]),
        "state.0": np.zeros((2, 1), np.float32),
    }
    assert_allclose(call(inputs)["action"][:, 0], [0.07, 0], atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("network", [small("lstm"), small(frames=3)])
def test_ppo_remembers(network):
    policy = bx.train(bx.PPO(network=network, learning_rate=3e-3), Cue, steps=15_000, progress=False).policy
    assert bx.evaluate(policy, Cue, episodes=50).returns.mean() == 1


@pytest.mark.parametrize(
    ("space", "kind", "width"),
    [
        (Box(-1, 1, ()), Numbers, 2),
        (Box(0, 9, (2, 3), np.int64), Numbers, 12),
        (Discrete(19, start=2), Labels, 38),
        (MultiDiscrete([100_000, 4]), Labels, 128),
        (Box(0, 255, (40, 48, 3), np.uint8), Image, 512),
        (Box(0, 255, (3, 40, 48), np.uint8), Image, 512),
        (Box(0, 255, (40, 40), np.uint8), Image, 512),
        (Box(0, 1, (10, 10, 4), bool), Image, 128),
    ],
)
def test_default_encoders(space, kind, width):
    spec, _ = spaces.from_gymnasium(space, "observation"), space.seed(0)
    encoder = jax.jit(
        lambda: Encoder(small(frames=2), with_rules(spec_of(space), small(frames=2)), jax.random.key(0))
    )()
    frames = spec.to_storage([[space.sample() for _ in range(2)] for _ in range(3)], (3, 2))
    features = np.asarray(jax.jit(lambda encoder: encoder(frames, (3,)).pooled)(encoder))
    assert isinstance(encoder.parts[0], kind) and features.shape == (3, width)
    assert len(np.unique(features, axis=0)) == 3 and 0.01 < np.abs(features).max() < 10


@pytest.mark.thorough
def test_own_modules_are_trained_saved_and_asked_for():
    class Shuffled(eqx.Module):
        order: jax.Array
        layers: eqx.nn.Sequential

        def __call__(self, x, key=None):
            return self.layers(x[self.order], key=key)

    def encoder(spec, key):
        layers = [eqx.nn.Linear(3, 4, key=key), eqx.nn.Dropout(), eqx.nn.Lambda(jnp.tanh)]
        return Shuffled(jax.random.permutation(key, spec.shape[0]), eqx.nn.Sequential(layers))

    network = bx.Network(
        encoders={"arm.joints": encoder},
        torso=lambda spec, key: eqx.nn.MLP(spec.shape[0], 5, 8, 1, key=key),
        head=lambda spec, outputs, key: eqx.nn.Linear(spec.shape[0], outputs, key=key),
    )
    observed = Dict(arm=Dict(joints=Box(-1, 1, (3,))), tool=Discrete(3))
    agent = bx.PPO(network=network, optimizer=optax.adafactor)
    learner, actor = learner_and_actor(agent, lambda: RandomEnv(observed, Box(-1, 1, (2,))))
    before = learner.policy
    for _ in range(2):  # In the first round the normalizer knows no inputs.
        learner.learn(actor.run(learner.collect_policy, length=16))
    weights = [saved(policy, "model.").values() for policy in (before, learner.policy)]
    assert all((a != b).any() == (a.dtype == np.float32) for a, b in zip(*weights, strict=True))
    learner.policy.save("own.policy")
    with pytest.raises(bx.BellmaxError, match=r'torso, head, encoders\["arm.joints"\].*network='):
        bx.load_policy("own.policy")
    observation = observed.sample()
    assert_allclose(
        bx.load_policy("own.policy", network=network).act(observation)[0], learner.policy.act(observation)[0]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": {"observaton": lambda spec, key: None}}, "Did you mean 'observation'"),
        (
            {"encoders": {"observation": lambda spec, key: eqx.nn.Linear(9, 2, key=key)}},
            r"encoder of observation.*\(3,\)",
        ),
        ({"torso": lambda spec, key: eqx.nn.Lambda(jnp.sum)}, "torso must return a vector"),
        ({"head": lambda spec, outputs, key: eqx.nn.Identity()}, "asked for 3 outputs"),
        ({"memory": lambda spec, key: eqx.nn.Identity()}, "initial_carry"),
    ],
)
def test_a_wrong_module_is_named(options, message):
    with pytest.raises(bx.BellmaxError, match=message):
        learner_and_actor(bx.PPO(network=bx.Network(**options)), noise)

"""One update of each agent, against its formula written out for the same networks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import assert_same
from numpy.testing import assert_allclose

import bellmax as bx
from bellmax.agents import Batch, on_policy
from bellmax.agents.batches import Trajectories
from bellmax.agents.optimizers import Trainable
from bellmax.compute.keys import split
from bellmax.data.experience import Sample
from bellmax.data.specs import EnvSpec
from bellmax.learning.setup import final_agent
from bellmax.maths.returns import Transitions
from bellmax.maths.schedules import Clock
from bellmax.networks.preprocessor import Preprocessor
from bellmax.networks.rules import with_rules
from bellmax.networks.trunk import Inputs

N, RATE = 12, 0.1
PLAIN = {"network": bx.Network(hidden=(5,)), "optimizer": "sgd", "learning_rate": RATE, "max_grad_norm": None}
SOFT = {"target_rate": 0.25, "target_period": 1}
CHOICE = EnvSpec.of(Box(-1, 1, (3,)), Discrete(4), masked=True)
AMOUNTS = EnvSpec.of(Box(-1, 1, (3,)), Box(-1, 1, (2,)))
KEY = jax.random.key(1)
ROWS = np.arange(N)


def random_state(agent, spec):
    """Every network, each target too, has weights of its own."""
    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: agent.init(spec, KEY))
    return jax.tree.map(lambda leaf: 0.7 * rng.standard_normal(leaf.shape, np.float32), shapes)


def random_batch(spec):
    rng = np.random.default_rng(1)
    choices = rng.integers(4, size=(1, N, len(spec.layout.sizes)), dtype=np.int32)

    def inputs():
        return Inputs(rng.standard_normal((1, N, 3), np.float32), np.zeros((1, N), bool), {})

    def legal():
        return (rng.random((1, N, 4)) < 0.4) | (np.arange(4) == choices) if spec.masked else None

    return Batch(
        inputs=inputs(),
        legal=legal(),
        action=Sample(choices, np.float32(rng.uniform(-1, 1, (1, N, spec.layout.amounts)))),
        reward=rng.standard_normal((1, N), np.float32),
        discount=rng.choice(np.float32([0, 0.5, 0.9]), (1, N)),
        next_inputs=inputs(),
        next_legal=legal(),
        valid=ROWS[None] != 2,
        weights=rng.random(N, np.float32),
        fields={},
        sums={},
    )


def updated(agent, spec, updates=0):
    agent = final_agent(agent)
    state, batch = random_state(agent, spec), random_batch(spec)
    clock = Clock.at(0)._replace(updates=np.uint32(updates))
    return state, batch, *jax.jit(agent.update)(state, batch, clock, KEY)


def mean(batch, values):
    return (batch.weights * values)[batch.valid[0]].sum() / (N - 1)


def assert_close(found, expected):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def assert_descends(before: Trainable, after: Trainable, loss):
    """Returns the loss."""
    value, gradient = jax.jit(jax.value_and_grad(loss))(before.model)
    assert_close(after.model, jax.tree.map(lambda weight, slope: weight - RATE * slope, before.model, gradient))
    return pytest.approx(float(value), rel=1e-3)


def assert_follows(before, after, trained):
    assert_close(after, jax.tree.map(lambda old, new: 0.75 * old + 0.25 * new, before, trained))


def outputs(model, inputs):
    """The last layer's numbers for each row."""
    return model.head(inputs.observation[0])


def log_chances(actor, inputs, legal):
    return jax.nn.log_softmax(jnp.where(legal[0], outputs(actor, inputs), -1e9))


def critic_outputs(critic, inputs, amounts):
    return jnp.stack([head(jnp.concatenate([inputs.observation[0], amounts], -1)) for head in critic.heads])


def choice_values(critic, inputs):
    table = critic_outputs(critic, inputs, np.zeros((N, 0), np.float32))
    return table[..., :1] + table[..., 1:]


@pytest.mark.parametrize(("double", "loss"), [(True, "huber"), (False, "squared")])
def test_dqn(double, loss):
    agent = bx.DQN(**PLAIN, **SOFT, dueling=False, double=double, loss=loss)
    state, batch, new, metrics, errors = updated(agent, CHOICE)
    later = outputs(state.target, batch.next_inputs)
    judged = outputs(state.online.model, batch.next_inputs) if double else later
    best = np.where(batch.next_legal[0], judged, -np.inf).argmax(-1)
    target = batch.reward[0] + batch.discount[0] * later[ROWS, best]

    def error(model):
        return target - outputs(model, batch.inputs)[ROWS, batch.action.discrete[0, :, 0]]

    def formula(model):
        size = jnp.abs(error(model))
        return mean(batch, size**2 if loss == "squared" else jnp.where(size < 1, size**2 / 2, size - 0.5))

    assert metrics["value_loss"] == assert_descends(state.online, new.online, formula)
    assert_close(errors[0], error(state.online.model))
    assert_follows(state.target, new.target, new.online.model)


def test_c51():
    agent = bx.C51(**PLAIN, **SOFT, dueling=False, atoms=5, min_return=-2, max_return=2)
    state, batch, new, metrics, _ = updated(agent, CHOICE)
    atoms = np.linspace(-2, 2, 5)

    def chances(model, inputs):
        return jax.nn.softmax(outputs(model, inputs).reshape(N, 5, 4), axis=1)

    means = np.einsum("a,nak->nk", atoms, chances(state.online.model, batch.next_inputs))
    later = chances(state.target, batch.next_inputs)[ROWS, :, np.where(batch.next_legal[0], means, -9).argmax(-1)]
    shifted = np.clip(batch.reward[0, :, None] + batch.discount[0, :, None] * atoms, -2, 2)
    target = np.einsum("na,nab->nb", later, np.maximum(1 - np.abs(shifted[..., None] - atoms), 0))

    def formula(model):
        predicted = chances(model, batch.inputs)[ROWS, :, batch.action.discrete[0, :, 0]]
        return mean(batch, (target * (np.log(target + 1e-30) - jnp.log(predicted))).sum(-1))

    assert metrics["value_loss"] == assert_descends(state.online, new.online, formula)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("agent", [bx.SAC(**PLAIN, **SOFT), bx.CQL(**PLAIN, **SOFT, penalty=0.7)], ids=["SAC", "CQL"])
def test_soft_agents_on_a_masked_choice(agent):
    state, batch, new, metrics, _ = updated(agent, CHOICE)
    temperature = np.exp(state.log_temperatures.model[0])
    conservative = isinstance(agent, bx.CQL)

    def value_and_entropy(actor, critic, inputs, legal):
        logs = log_chances(actor, inputs, legal)
        return (jnp.exp(logs) * choice_values(critic, inputs)).sum(-1).min(0), -(jnp.exp(logs) * logs).sum(-1)

    later, entropy = value_and_entropy(state.actor.model, state.target, batch.next_inputs, batch.next_legal)
    target = batch.reward[0] + batch.discount[0] * (later if conservative else later + temperature * entropy)

    def critic_loss(critic):
        values = choice_values(critic, batch.inputs)
        taken = values[:, ROWS, batch.action.discrete[0, :, 0]]
        overrated = jax.nn.logsumexp(values, -1, where=batch.legal) - taken
        return mean(batch, ((taken - target) ** 2 + 0.7 * conservative * overrated).mean(0))

    def actor_loss(actor):
        value, entropy = value_and_entropy(actor, state.critic.model, batch.inputs, batch.legal)
        return -mean(batch, value + temperature * entropy)

    _, entropy = value_and_entropy(state.actor.model, state.target, batch.inputs, batch.legal)
    excess = mean(batch, entropy - 0.3 * np.log(batch.legal[0].sum(-1)))
    assert_descends(state.critic, new.critic, critic_loss)
    assert metrics["policy_loss"] == assert_descends(state.actor, new.actor, actor_loss)
    assert_descends(state.log_temperatures, new.log_temperatures, lambda logs: logs[0] * excess)
    assert_follows(state.target, new.target, new.critic.model)


def test_sac_on_amounts():
    state, batch, new, metrics, _ = updated(bx.SAC(**PLAIN), AMOUNTS)
    temperature = np.exp(state.log_temperatures.model[1])

    def soft_value(actor, critic, inputs, key):
        centre, spread = jnp.split(outputs(actor, inputs), 2, -1)
        deviation = jnp.exp(jnp.clip(actor.log_std + spread, -10, 2))
        latent = centre + deviation * jax.random.normal(key, (N, 2))
        log_density = jax.scipy.stats.norm.logpdf(latent, centre, deviation) + 2 * jnp.log(jnp.cosh(latent))
        return critic_outputs(critic, inputs, jnp.tanh(latent))[..., 0].min(0) - temperature * log_density.sum(-1)

    keys = split(KEY)
    later = soft_value(state.actor.model, state.target, batch.next_inputs, keys[0])
    target = batch.reward[0] + batch.discount[0] * later

    def critic_loss(critic):
        return mean(
            batch, ((critic_outputs(critic, batch.inputs, batch.action.continuous[0])[..., 0] - target) ** 2).mean(0)
        )

    def actor_loss(actor):
        return -mean(batch, soft_value(actor, state.critic.model, batch.inputs, keys[1]))

    assert metrics["value_loss"] == assert_descends(state.critic, new.critic, critic_loss)
    assert metrics["policy_loss"] == assert_descends(state.actor, new.actor, actor_loss)


def test_cql_estimates_the_integral_over_amounts():
    """Where Q is 0 everywhere, the logarithm of the integral of exp Q is that of the area of [-1, 1]^2."""
    agent = final_agent(bx.CQL(**PLAIN, penalty=1, action_samples=2000))
    state, batch = jax.tree.map(np.zeros_like, random_state(agent, AMOUNTS)), random_batch(AMOUNTS)
    loss, plain = jax.jit(agent.critic_loss)(state.critic.model, state.actor.model, batch, np.zeros((1, N)), KEY)
    assert loss - plain.loss == pytest.approx(mean(batch, np.full(N, np.log(4))), rel=0.02)


@pytest.mark.parametrize("updates", [0, 1])
def test_td3(updates):
    agent = bx.TD3(**PLAIN, **SOFT, target_noise=0.5, target_noise_clip=0.3)
    state, batch, new, metrics, _ = updated(agent, AMOUNTS, updates)
    noise = np.clip(0.5 * jax.random.normal(KEY, (N, 2)), -0.3, 0.3)
    action = np.clip(np.tanh(outputs(state.target_actor, batch.next_inputs)) + noise, -1, 1)
    later = critic_outputs(state.target_critic, batch.next_inputs, action)[..., 0].min(0)
    target = batch.reward[0] + batch.discount[0] * later

    def critic_loss(critic):
        return mean(
            batch, ((critic_outputs(critic, batch.inputs, batch.action.continuous[0])[..., 0] - target) ** 2).mean(0)
        )

    def actor_loss(actor):
        action = jnp.tanh(outputs(actor, batch.inputs))
        return -mean(batch, critic_outputs(state.critic.model, batch.inputs, action)[0, :, 0])

    assert metrics["value_loss"] == assert_descends(state.critic, new.critic, critic_loss)
    if updates:
        assert_descends(state.actor, new.actor, actor_loss)
    else:
        assert_same(new.actor.model, state.actor.model)
    assert_follows((state.target_actor, state.target_critic), new[2:], (new.actor.model, new.critic.model))


def test_bc():
    state, batch, new, metrics, _ = updated(bx.BC(**PLAIN), CHOICE)

    def formula(actor):
        return -mean(batch, log_chances(actor, batch.inputs, batch.legal)[ROWS, batch.action.discrete[0, :, 0]])

    assert metrics["policy_loss"] == assert_descends(state, new, formula)


def test_iql():
    state, batch, new, metrics, _ = updated(bx.IQL(**PLAIN, **SOFT, expectile=0.7, sharpness=2), CHOICE)
    taken = batch.action.discrete[0, :, 0]

    def advantages(value):
        return choice_values(state.target, batch.inputs)[:, ROWS, taken].min(0) - outputs(value, batch.inputs)[:, 0]

    def value_formula(value):
        return mean(batch, jnp.abs(0.7 - (advantages(value) < 0)) * advantages(value) ** 2)

    def critic_formula(critic):
        target = batch.reward[0] + batch.discount[0] * outputs(new.value.model, batch.next_inputs)[:, 0]
        return mean(batch, ((choice_values(critic, batch.inputs)[:, ROWS, taken] - target) ** 2).mean(0))

    def actor_formula(actor):
        advantage = advantages(state.value.model)
        weight = jnp.minimum(jnp.exp(2 * advantage / mean(batch, advantage**2) ** 0.5), 100)
        return -mean(batch, weight * log_chances(actor, batch.inputs, batch.legal)[ROWS, taken])

    assert_descends(state.value, new.value, value_formula)
    assert metrics["value_loss"] == assert_descends(state.critic, new.critic, critic_formula)
    assert metrics["policy_loss"] == assert_descends(state.actor, new.actor, actor_formula)
    assert_follows(state.target, new.target, new.critic.model)


def one_stream():
    """Three steps to a termination, a reset, two to a time limit, a reset, and two of an unfinished episode."""
    rng = np.random.default_rng(2)
    valid = np.array([1, 1, 1, 0, 1, 1, 0, 1, 1], bool)[:, None]
    last = np.array([0, 0, 1, 0, 0, 1, 0, 0, 0], bool)[:, None]
    discount = np.float32([0.9, 0.9, 0, 0.9, 0.9, 0.9, 0.9, 0.9, 0.9])[:, None]
    return Trajectories(
        spec=CHOICE,
        preprocessor=Preprocessor.fresh(with_rules(CHOICE, bx.Network()), 1, (None,)),
        observation=rng.standard_normal((10, 1, 3), np.float32),
        first=np.concatenate([[[True]], ~valid]),
        carry={},
        mask=None,
        sample=Sample(rng.integers(4, size=(9, 1, 1), dtype=np.int32), np.zeros((9, 1, 0), np.float32)),
        log_prob=np.full((9, 1), -1, np.float32),
        transitions=Transitions(rng.standard_normal((9, 1), np.float32) * valid, discount, valid),
        last=last,
        fields={},
    )


def advantages(stream, values, decay):
    reward, discount, valid = (part[:, 0] for part in stream.transitions)
    found = np.zeros(10)
    for row in np.flatnonzero(valid)[::-1]:
        found[row] = reward[row] + discount[row] * (values[row + 1] + decay * found[row + 1]) - values[row]
    return found[:-1]


def test_ppo_counts_each_transition_once_toward_its_gae_return():
    options = PLAIN | {"learning_rate": 0}
    agent = final_agent(
        bx.PPO(**options, gae_lambda=0.6, epochs=3, batch_size=5, normalize_advantages=False, clip=None)
    )
    state, stream = random_state(agent, CHOICE), one_stream()
    _, metrics = jax.jit(agent.update)(state, stream, Clock.at(0), KEY)
    actor, critic = state.networks.model
    advantage = advantages(stream, critic.head(stream.observation[:, 0])[:, 0], 0.6)
    logs = jax.nn.log_softmax(actor.head(stream.observation[:-1, 0]))[np.arange(9), stream.sample.discrete.ravel()]
    batches = [[row for row in rows if row not in (-1, 3, 6)] for rows in np.asarray(on_policy._shuffled(9, 5, 3, KEY))]
    for name, terms in {"value_loss": advantage**2, "policy_loss": -np.exp(logs + 1) * advantage}.items():
        assert metrics[name] == pytest.approx(np.mean([terms[rows].mean() for rows in batches]), rel=1e-3)


def test_reinforce_learns_from_whole_episodes_only():
    agent = final_agent(bx.REINFORCE(**PLAIN, entropy_weight=0.3))
    state, stream = random_state(agent, CHOICE), one_stream()
    new, _ = jax.jit(agent.update)(state, stream, Clock.at(0), KEY)
    seen, whole = stream.observation[:, 0], np.array([0, 1, 2, 4, 5])
    values = state.model.baseline.head(seen)[:, 0]
    advantage = advantages(stream, values, 1.0)

    def formula(networks):
        logs = jax.nn.log_softmax(networks.actor.head(seen[:-1]))
        gain = advantage * logs[np.arange(9), stream.sample.discrete.ravel()] - 0.3 * (jnp.exp(logs) * logs).sum(-1)
        errors = networks.baseline.head(seen[:-1])[:, 0] - (values[:-1] + advantage)
        return -gain[whole].sum() / 2 + (errors[whole] ** 2).mean()

    assert_descends(state, new, formula)

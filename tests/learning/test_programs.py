"""The runs of a process share compiled programs, and no run gets another's numbers or code."""

import contextlib
import dataclasses
import gc
import weakref

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SMALL, assert_same, learner_and_actor, saved, small

import bellmax as bx
from bellmax.agents.catalog import AGENTS
from bellmax.compute import programs as machine_code
from bellmax.envs import CartPole
from bellmax.learning import programs
from bellmax.learning.setup import final_agent
from bellmax.settings.schema import NOT_TRACED, hints, traced_mark

QUICK = {"rollout_steps": 4, "warmup_steps": 4, "batch_size": 8, "epochs": 2, "episodes": 2}
EVERY_TERM = {"value_clip": 0.5, "entropy_weight": 0.01, "initial_kl_weight": 0.5, "max_kl": 0.5, "gae_lambda": 0.9}
EVERY_TERM |= {"reward_clip": 0.9, "reward_scale": 0.5, "max_grad_norm": 0.5, "target_rate": 0.5, "temperature": 0.5}
HEARD = []
jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: HEARD.append(event))


@contextlib.contextmanager
def without_compiling():
    HEARD.clear()
    yield
    assert not [event for event in HEARD if "backend_compile" in event]


def train(agent, env="CartPole-v1", **options):
    return bx.train(agent, env, **{"steps": 30, "num_envs": 2, "progress": False, **options})


def lowered(settings):
    """With every number a fifth smaller, but for those of the model's structure."""
    changes = {}
    for name, value in vars(settings).items():
        if isinstance(value, bx.Schedule):
            changes[name] = bx.Schedule(start=0.8 * value.start, end=0.8 * value.end, steps=20)
        elif isinstance(value, float) and traced_mark(hints(type(settings))[name]) is not NOT_TRACED:
            changes[name] = 0.8 * value
    return dataclasses.replace(settings, **changes)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "name",
    [name if name in ("ppo", "dqn") else pytest.param(name, marks=pytest.mark.thorough) for name in AGENTS],
)
def test_other_numbers_compile_nothing_and_learn_what_constants_do(name):
    kind = AGENTS[name]
    settings = {key: value for key, value in (QUICK | EVERY_TERM).items() if key in hints(kind)}
    settings |= {} if name.startswith("lin") else {"network": SMALL, "optimizer": "sgd"}
    first = final_agent(kind(**settings))
    second = lowered(first)
    replay = bx.Replay(capacity=99, prioritized=True) if "n_step" in dir(kind) else None
    envs = bx.make_envs("Pendulum-v1" if name in ("sac", "td3", "ddpg", "cql") else "CartPole-v1", num_envs=2)

    def learned(agent, replay, seed):
        learner = bx.Learner(agent, envs.spec, replay=replay, seed=seed, steps=1000 + seed)
        actor = bx.Actor(envs)
        for _ in range(2):
            learner.learn(actor.run(learner.collect_policy, length=32 if kind.offline else 16))
        if kind.offline:
            learner.update(3)
        return list(saved(learner.policy).values())

    learned(first, replay, 0)
    replay = replay and lowered(replay)
    with without_compiling():
        shared = learned(second, replay, 1)
    own = type("Own", (kind,), {})(**vars(second))
    for one, other in zip(shared, learned(own, replay, 1), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-3, atol=1e-5)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "env"),
    [
        (bx.PPO(network=small("gru"), rollout_steps=4, sequence_length=2), "CartPole-v1"),
        (bx.DQN(network=SMALL, rollout_steps=1, warmup_steps=4), "CartPole-v1"),
        (bx.PPO(network=SMALL, rollout_steps=4), CartPole),
    ],
    ids=["in turns", "in lockstep", "compiled"],
)
def test_the_next_train_compiles_nothing(agent, env):
    """A constant takes a schedule's place, and a given gamma turns fit_gamma off."""
    first = train(agent, env, run_dir="first")
    with without_compiling():
        other = train(dataclasses.replace(agent, learning_rate=0.01, gamma=0.5), env, seed=1, steps=40, run_dir="next")
        again = train(agent, env)
    assert other.metrics["gamma"] == 0.5
    assert_same(first.policy, again.policy)


@pytest.mark.thorough
def test_a_users_agent_may_branch_on_its_settings_and_compiles_once():
    class Branching(bx.DQN):
        def compare(self, predicted, later, batch, model):
            return super().compare(predicted, later if self.gamma > 0.5 else 0.0, batch, model)

    agent = Branching(network=SMALL, warmup_steps=4, batch_size=8)
    train(agent)
    with without_compiling():
        train(agent, seed=1, steps=40)


def test_a_users_module_is_never_taken_for_what_it_was():
    outside = {}

    def torso(spec, key):
        return eqx.nn.Sequential([eqx.nn.Lambda(lambda x: jnp.ones(300) * outside["weights"])])

    agent = bx.DQN(network=bx.Network(torso=torso), dueling=False, epsilon=0, warmup_steps=0)
    chosen = []
    for sign in (1, -1):
        outside["weights"] = sign * np.linspace(0, 1, 300, dtype=np.float32)
        learner, actor = learner_and_actor(agent, "CartPole-v1")
        chosen.append(actor.run(learner.collect_policy, length=1).action[0, 0])
    assert sorted(chosen) == [0, 1]


@pytest.mark.parametrize("calls_back", [False, True])
def test_a_compiled_environment_is_never_taken_for_what_it_was(calls_back):
    class Paying(CartPole):
        def step(self, state, action, key):
            state, observation, _, *ends = super().step(state, action, key)
            pay = np.float32(self.pay)
            return state, observation, jax.pure_callback(lambda: pay, pay) if calls_back else pay, *ends

    policy = learner_and_actor(bx.PPO(network=SMALL), CartPole)[0].policy
    for Paying.pay in (1, 2):
        result = bx.evaluate(policy, Paying, episodes=1)
        assert result.returns == Paying.pay * result.lengths


@pytest.mark.thorough
def test_the_caches_have_limits(monkeypatch):
    spec = bx.make_envs("CartPole-v1").spec
    oldest = weakref.ref(bx.Learner(bx.LinUCB(rollout_steps=99), spec)._engine.programs)
    gc.collect()
    assert oldest() is not None
    for length in range(programs.MAX_SETUPS):
        bx.Learner(bx.LinUCB(rollout_steps=100 + length), spec)
    gc.collect()
    assert oldest() is None

    monkeypatch.setattr(machine_code, "MAX_PROGRAMS", 2)
    machine_code._compiled.clear()
    for factor in range(4):
        assert machine_code.Reusing(lambda x, factor=factor: factor * x)(np.float32(2)) == 2 * factor
    assert len(machine_code._compiled) == 2


def test_programs_that_ignore_other_arguments_are_not_taken_for_each_other():
    one, two = np.float32([1, 2])
    assert machine_code.Reusing(lambda a, b: -a)(one, two) == -1
    assert machine_code.Reusing(lambda a, b: -b)(one, two) == -2
    assert machine_code.Reusing(lambda a, b: -a)(one, np.zeros(3)) == -1

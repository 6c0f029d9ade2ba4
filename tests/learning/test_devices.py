"""Several devices, which here are simulated on the CPU, and replay in host memory."""

import jax
import numpy as np
import pytest
from environments import Cue
from helpers import SMALL, assert_same, learner_and_actor, saved, small

import bellmax as bx
from bellmax.acting.stepper import Stepper
from bellmax.compute import platforms
from bellmax.drivers.choice import driver_for
from bellmax.envs import CartPole, Pendulum

REPLAY = bx.Replay(capacity=500, prioritized=True)
PPO = bx.PPO(network=small("gru"), rollout_steps=8, sequence_length=4, batch_size=12, epochs=2)
SAC = bx.SAC(network=SMALL, warmup_steps=20, batch_size=16, updates_per_step=0.25)


@pytest.mark.thorough
@pytest.mark.parametrize(("agent", "env", "replay"), [(PPO, "CartPole-v1", None), (SAC, Pendulum, REPLAY)])
def test_two_devices_learn_what_one_does(agent, env, replay):
    options = {"steps": 100, "num_envs": 4, "replay": replay, "progress": False}
    one, two = (bx.train(agent, env, devices=count, run_dir=str(count), **options) for count in (1, "all"))
    assert one.metrics["updates"] == two.metrics["updates"] > 10
    for a, b in zip(*(saved(run.policy).values() for run in (one, two)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
    assert bx.train(agent, env, devices=2, run_dir="all", resume=True, **options | {"steps": 150}).steps >= 150


def test_each_device_holds_half_of_the_environments_and_of_a_batch():
    agent = bx.PPO(network=bx.Network(hidden=(17,)), rollout_steps=50, batch_size=100)
    learner, actor = learner_and_actor(agent, CartPole, num_envs=14, devices=2)
    collector, engine = actor._collector, learner._engine
    driver = driver_for(collector, engine)
    arguments = (None, engine._packed, collector.state_for(engine.collect_policy), np.zeros(2, np.uint32), np.int32(1))
    program = driver._loop_of(engine.programs).lower(*arguments).compile().as_text()
    assert "f32[7,17]" in program and "f32[50,17]" in program and "all-reduce" in program
    assert "f32[14,17]" not in program and "f32[100,17]" not in program


def test_more_devices_than_there_are():
    with pytest.raises(bx.BellmaxError, match="devices is 3, but JAX finds only 2"):
        bx.train(PPO, CartPole, steps=1, devices=3)


@pytest.mark.thorough
def test_replay_can_stay_on_the_host_while_the_learner_is_elsewhere():
    host, accelerator = jax.local_devices()
    agent = bx.DQN(network=small("gru"), batch_size=64, sequence_length=4, burn_in=0, warmup_steps=200, n_step=1)
    options = {"num_envs": 4, "replay": bx.Replay(capacity=3000, prioritized=True, host=True), "progress": False}
    with jax.default_device(accelerator):
        run = bx.train(agent, Cue, steps=3000, run_dir="run", checkpoint_every=1400, **options)
        assert {leaf.device for leaf in jax.tree.leaves(run._loop.learner.source.store._state)} == {host}
        assert {leaf.device for leaf in run._loop.learner._packed} == {accelerator}
        assert run.metrics["updates"] == (run.steps - 200) // 4
        assert len(np.unique(run._loop.learner.source.store._state.weights[0])) > 100
        max(run.run_dir.glob("checkpoints/*")).unlink()
        assert_same(bx.train(agent, Cue, steps=3000, run_dir="run", resume=True, **options).policy, run.policy)
    assert bx.evaluate(run.policy, Cue, episodes=40).returns.mean() == 1


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("agent", "most_weights"),
    [
        (bx.PPO(network=small("gru", frames=2), rollout_steps=8, sequence_length=4), 10**6),
        (bx.DQN(network=SMALL, warmup_steps=20, rollout_steps=1, batch_size=8), 10**6),
        (bx.DQN(network=SMALL, warmup_steps=20, rollout_steps=1, batch_size=8), 10),
    ],
    ids=["ppo", "dqn", "too large for the host"],
)
def test_python_environments_act_on_the_host_beside_an_accelerator(agent, most_weights, monkeypatch):
    """The second CPU stands in for the accelerator, with all the choices for one."""
    host, accelerator = jax.local_devices()
    options = {"steps": 100, "num_envs": 2, "progress": False}
    usual = bx.train(agent, "CartPole-v1", **options)

    theirs = platforms.ACCELERATOR._replace(host_acts_up_to=most_weights)
    monkeypatch.setattr(platforms, "of", lambda device: theirs if device == accelerator else platforms.CPU)
    places, carry_out = set(), Stepper.carry_out
    monkeypatch.setattr(
        Stepper, "carry_out", lambda self, record, rest: places.add(record[0].device) or carry_out(self, record, rest)
    )
    options |= {"run_dir": "run", "checkpoint_every": 40}
    with jax.default_device(accelerator):
        run = bx.train(agent, "CartPole-v1", **options)
        assert places == {host if most_weights > 10 else accelerator}
        assert {leaf.device for leaf in run._loop.learner._packed} == {accelerator}
        max(run.run_dir.glob("checkpoints/*")).unlink()
        assert_same(bx.train(agent, "CartPole-v1", resume=True, **options).policy, run.policy)
    for a, b in zip(*(saved(each.policy).values() for each in (usual, run)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)

"""The declared fields of a step, on their way from whoever produces them to the update."""

import asyncio
import dataclasses

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from helpers import SMALL
from numpy.testing import assert_allclose, assert_array_equal

import bellmax as bx
from bellmax.agents import OffPolicyAgent, OnPolicyAgent, StepField, StochasticModel
from bellmax.distributed.table import ServerSettings, ServerTable
from bellmax.learning.engine import LearnerEngine
from bellmax.learning.setup import Setup, final_agent
from bellmax.learning.wrappers import UpdateWrapper

PLAIN = {"network": SMALL, "normalize_observations": False, "normalize_rewards": False, "gamma": 0.5}


class Ladder(gym.Env):
    """Climbs from 0 to 5. The reward, the cost and the discount all follow from the rung that a step arrives on."""

    observation_space, action_space = Box(0, 5, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.rung = 0
        return np.zeros(1), {}

    def step(self, action):
        self.rung += 1
        return np.full(1, self.rung), self.rung, self.rung == 5, False, {"cost": 2 * self.rung, "wait": 1 / self.rung}


class CompiledLadder(bx.CompiledEnv):
    observation_space, action_space = Ladder.observation_space, Ladder.action_space

    def reset(self, key):
        return jnp.zeros(()), jnp.zeros(1)

    def step(self, rung, action, key):
        rung += 1
        return rung, rung[None], rung, rung == 5, False, {"cost": 2 * rung, "wait": 1 / rung, "unused": jnp.ones(3)}


def ladder(env=Ladder):
    return bx.Env(env, info=("cost",), discount_key="wait")


class Telling(StochasticModel):
    """Gives the rung that it acted on, twice."""

    def explore(self, features, *rest):
        return super().explore(features, *rest)._replace(fields={"rung": features.pooled.repeat(2, -1)})


class Auditor:
    """Learns nothing, and reports by how much the fields that it gets differ from what the rewards imply."""

    step_fields = (StepField("rung", shape=(2,), dtype="int32"),)

    def init(self, spec, key):
        return Telling(self.network, spec, key)

    def model(self, state):
        return state

    def audit(self, experience, summed_reward):
        fields, rung = experience.fields, experience.inputs.observation[: len(summed_reward), :, 0]
        wrong = jnp.abs(fields["rung"] - rung[..., None]).sum(-1) + jnp.abs(fields["info/cost"] - 2 * (rung + 1))
        wrong += jnp.abs(experience.info["cost"] - 2 * summed_reward)
        wrong += jnp.abs(fields["discount"] - jnp.where(rung == 4, 1, 1 / (rung + 1)))
        return {"wrong": experience.mean(wrong), "rung": experience.mean(fields["rung"][..., 1])}


class OffPolicyAuditor(Auditor, OffPolicyAgent):
    def update(self, state, batch, clock, key):
        return state, self.audit(batch, batch.reward), batch.reward


class OnPolicyAuditor(Auditor, OnPolicyAgent):
    def update(self, state, trajectories, clock, key):
        return state, self.audit(trajectories, trajectories.inputs.observation[:-1, :, 0] + 1)


OFF_POLICY = OffPolicyAuditor(**PLAIN, n_step=3, warmup_steps=0, rollout_steps=4)


def assert_sound(metrics):
    assert metrics["wrong"] < 1e-5 and 1.5 < metrics["rung"] < 2.5


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("agent", "env", "options"),
    [
        (OFF_POLICY, Ladder, {"num_envs": 2}),
        (OFF_POLICY, Ladder, {"num_envs": 2, "workers": 2, "replay": bx.Replay(capacity=99, host=True)}),
        (dataclasses.replace(OFF_POLICY, rollout_steps=1), Ladder, {}),
        (OFF_POLICY, CompiledLadder, {}),
        (OFF_POLICY, lambda: gym.vector.SyncVectorEnv([Ladder] * 2, autoreset_mode="SameStep"), {}),
        (OnPolicyAuditor(**PLAIN, rollout_steps=7), Ladder, {}),
        (OnPolicyAuditor(**PLAIN, rollout_steps=7), CompiledLadder, {}),
    ],
    ids=["replay", "workers and host", "lockstep", "compiled", "vector", "on-policy", "compiled on-policy"],
)
def test_every_field_reaches_the_update_and_is_summed_like_the_reward(agent, env, options):
    assert_sound(bx.train(agent, ladder(env), steps=200, log_every=200, progress=False, **options).metrics)


def collected(length=40):
    envs = bx.make_envs(ladder(), num_envs=2)
    policy = bx.Learner(OFF_POLICY, envs.spec).collect_policy
    return policy, bx.Actor(envs).run(policy, length=length)


def test_the_public_names_are_views_of_the_fields():
    _, rollout = collected(length=3)
    steps = rollout.steps
    assert set(rollout.fields) == {"info/cost", "discount", "rung"} and set(rollout.extras) == {"rung"}
    assert_array_equal(steps.info["cost"][:, 0], [np.nan, 2, 4, 6])
    assert_allclose(steps.extras["discount"][:, 0], [1, 1, 1 / 2, 1 / 3])
    flags = (steps.first, steps.terminated, steps.truncated)
    rebuilt = bx.TimeStep(steps.observation, steps.reward, *flags, None, steps.info, steps.extras)
    assert rebuilt.fields.keys() == steps.fields.keys()
    assert dataclasses.replace(steps, info={"cost": 7}).info == {"cost": 7}


def test_a_buffer_keeps_the_fields_of_its_spec_and_names_one_that_is_missing():
    policy, rollout = collected()
    buffer = bx.ReplayBuffer(policy.spec, replay=bx.Replay(capacity=99))
    buffer.add(rollout)
    drawn = buffer.sample(50).rollout
    assert_array_equal(drawn.extras["rung"][0], np.repeat(drawn.steps.observation[0], 2, -1))
    del rollout.steps.fields["info/cost"]
    with pytest.raises(bx.BellmaxError, match="its info lacks 'cost'"):
        buffer.add(rollout)


@pytest.mark.thorough
def test_they_pass_through_a_dataset():
    policy, rollout = collected(length=59)
    with bx.DatasetWriter("data", policy.spec) as writer:
        writer(rollout)
    assert_sound(bx.train(OFF_POLICY, dataset="data", steps=50, progress=False).metrics)
    with bx.DatasetWriter("without", bx.make_envs(ladder()).spec) as writer:
        writer(rollout)
    with pytest.warns(bx.BellmaxWarning, match="does not hold the agent's field 'rung'"):
        bx.train(OFF_POLICY, dataset="without", steps=1, progress=False)


@pytest.mark.thorough
def test_they_pass_through_a_replay_server():
    _, rollout = collected()
    agent = final_agent(OFF_POLICY)
    limiter = {"queue": None, "min_size": 0, "samples_per_insert": 0, "slack": 0, "length": 1}
    saving = {"checkpoint": None, "checkpoint_seconds": 1}
    spec = bx.make_envs(ladder()).spec
    table = ServerTable(
        ServerSettings(name="t", spec=spec, agent=agent, replay=bx.Replay(capacity=99), **limiter, **saving)
    )
    asyncio.run(table.add(rollout, 0))
    drawn = asyncio.run(table.sample(50, None, 0))[0].rollout
    assert_array_equal(drawn.fields["rung"][0], drawn.steps.observation[0].repeat(2, -1))
    assert_array_equal(drawn.fields["info/cost"][0], 2 * drawn.steps.reward[1])


def test_a_field_that_is_not_declared_is_refused():
    class Undeclared(OffPolicyAuditor):
        step_fields = ()

    with pytest.raises(bx.BellmaxError, match=r"gives the fields \['rung'\].*declare \[\]"):
        bx.train(Undeclared(**PLAIN), ladder(), steps=1)


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ((StepField("rung"), StepField("rung")), "Two fields of a step are named 'rung'"),
        ((StepField("discount"),), "named 'discount'"),
        ((StepField("info/height"),), "'info/height' in step_fields is kept for the environment"),
        ((StepField("cost"),), "'cost' in step_fields is kept for the environment"),
        (("rung",), "step_fields must be a StepField"),
    ],
)
def test_a_declaration_that_clashes_is_refused(declared, message, monkeypatch):
    monkeypatch.setattr(OffPolicyAuditor, "step_fields", declared)
    with pytest.raises(bx.BellmaxError, match=message):
        bx.Learner(OFF_POLICY, bx.make_envs(ladder()).spec)


def test_a_random_action_has_the_default_in_place_of_what_the_model_recorded():
    envs = bx.make_envs(ladder())
    learner = bx.Learner(dataclasses.replace(OFF_POLICY, warmup_steps=10), envs.spec)
    assert not bx.Actor(envs).run(learner.collect_policy, length=4).extras["rung"].any()


def test_a_nan_that_the_model_recorded_stops_learning_and_is_not_taken_for_0(monkeypatch):
    _, rollout = collected()
    monkeypatch.setattr(OffPolicyAuditor, "step_fields", (StepField("rung", shape=(2,)),))
    rollout.extras["rung"] = np.full(rollout.extras["rung"].shape, np.nan)
    with pytest.raises(bx.BellmaxError, match="NaN"):
        bx.Learner(OFF_POLICY, bx.make_envs(ladder()).spec, replay=bx.Replay(capacity=99)).learn(rollout)


def test_a_compiled_environment_is_told_what_its_info_lacks():
    with pytest.raises(bx.BellmaxError, match=r"sixth value, with 'cots'. Did you mean 'cost'"):
        bx.make_envs(bx.Env(CompiledLadder, info=("cots",)))


def test_a_compiled_discount_above_1_is_refused():
    envs = bx.make_envs(bx.Env(CompiledLadder, discount_key="cost"))
    envs.reset(0)
    with pytest.raises(bx.BellmaxError, match="discount must be from 0 to 1"):
        envs.step(np.zeros(1, int))


class Bonus(UpdateWrapper):
    """Pays three times the rung as a bonus, and counts the updates."""

    name = "bonus"
    step_fields = (StepField("bonus", producer="update"),)

    def init(self, model, agent_state):
        return jnp.zeros(())

    def produce(self, own, rollout):
        return {"bonus": 3 * rollout.steps.observation[1:, :, 0]}

    def update(self, inner, stage, before, batch):
        after = inner(before, batch)
        count = before.wrappers[self.name] + 1
        metrics = after.metrics | {
            "excess": batch.mean(jnp.abs(batch.sums["bonus"] - 3 * batch.reward)),
            "count": count,
        }
        return after._replace(wrappers=after.wrappers | {self.name: count}, metrics=metrics)


def test_a_wrapper_keeps_a_state_and_gets_the_n_step_sum_of_its_own_field():
    policy, rollout = collected()
    engine = LearnerEngine(
        Setup.chosen_for(final_agent(OFF_POLICY), policy.spec, bx.Replay(capacity=99)).wrapped_in(Bonus())
    )
    metrics = engine.learn(rollout)
    assert_sound(metrics)
    assert metrics["excess"] < 1e-5 and metrics["count"] == pytest.approx((metrics["updates"] + 1) / 2)

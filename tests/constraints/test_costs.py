"""Costs and the parts of a reward are read and summed as a plain loop would."""

import gymnasium as gym
import numpy as np
import pytest
from limited import CompiledPump, Pump, limited, steady
from plants import Tank, proportional

import bellmax as bx
from bellmax.tf_agents import array_spec, py_environment, time_step


class Changed(gym.Wrapper):
    def __init__(self, change, env=Pump):
        super().__init__(env())
        self.change = change

    def step(self, action):
        return self.change(*self.env.step(action))


def spilling():
    """Its episodes differ in length, and only some steps have the key."""
    return Changed(lambda *step: (*step[:4], {"spill": step[0][0] - 5} if step[0][0] > 5 else {}), Tank)


def test_a_cost_per_step_is_the_mean_over_all_steps():
    result = bx.evaluate(
        proportional, bx.Env(spilling, constraints={"spill": bx.Constraint(per_step=0.2)}), episodes=30
    )
    env, sums = spilling(), []
    for seed in result.seeds:
        (observation, _), total, ended = env.reset(seed=int(seed)), 0, False
        while not ended:
            observation, _, ended, _, info = env.step(proportional(observation))
            total += info.get("spill", 0)
        sums.append(total)
    np.testing.assert_allclose(result.costs["spill"], sums, rtol=1e-5)
    cost = result.cost("spill")
    assert cost.low < cost.value == pytest.approx(sum(sums) / result.lengths.sum(), rel=1e-5) and cost.value < cost.high


@pytest.mark.parametrize(
    ("limit", "is_exceeded"),
    [
        ({"per_step": 0.15}, True),
        ({"per_step": 0.16}, False),
        ({"per_episode": 1.5}, True),
        ({"per_episode": 1.7}, False),
        ({"per_step": 0.15, "at_least": True}, False),
        ({"per_episode": 1.7, "at_least": True}, True),
    ],
)
def test_each_kind_of_limit(limit, is_exceeded):
    env = bx.Env(Pump, constraints={"wear": bx.Constraint(**limit)})
    result = bx.compare({"rule": lambda observation: [0.4 - 1e-7]}, env, episodes=3)
    assert result.evaluations["rule"].exceeded == ["wear"] * is_exceeded
    assert f"which {'breaks' if is_exceeded else 'meets'} its limit" in str(result)


@pytest.mark.parametrize("limit", [{}, {"per_step": 1, "per_episode": 1}])
def test_a_constraint_has_one_limit(limit):
    with pytest.raises(bx.BellmaxError, match="either per_step or per_episode"):
        bx.Constraint(**limit)


def test_an_evaluation_does_not_take_a_missing_cost_for_none():
    with pytest.raises(bx.BellmaxError, match=r"has a limit, but no step has given it.*wear"):
        bx.evaluate(steady, bx.Env(Pump, constraints={"Wear": bx.Constraint(per_step=1)}))
    with pytest.warns(bx.BellmaxWarning, match="has a limit, but no step has given"):
        assert "no step gave noise" in str(
            bx.compare({"rule": steady}, bx.Env(Pump, constraints={"noise": {"per_step": 1}}))
        )
    with pytest.raises(bx.BellmaxError, match="the reward has no such part"):
        bx.Env(Pump, reward_weights=[1, 1], constraints={"reward/2": bx.Constraint(per_step=1)})


class Broken(CompiledPump):
    def step(self, *arguments):
        return *super().step(*arguments)[:5], {"wear": np.nan}


@pytest.mark.parametrize("env", [lambda: Changed(lambda *step: (*step[:4], {"wear": np.nan})), Broken])
def test_a_cost_that_is_no_number_is_refused(env):
    with pytest.raises(bx.BellmaxError, match=r'info\["wear"\] has a limit, and so must be finite'):
        bx.evaluate(steady, limited(env))


@pytest.mark.parametrize("wrappers", [(), ("TimeLimit(5)",)])
def test_a_step_may_return_its_cost_as_a_sixth_value(wrappers):
    def safe():
        return Changed(lambda observation, reward, *rest: (observation, reward, 2.0, *rest))

    env = bx.Env(safe, wrappers=wrappers, constraints={"cost": bx.Constraint(per_episode=25)})
    assert list(bx.evaluate(steady, env, episodes=2).costs["cost"]) == [10 if wrappers else 20] * 2


def in_parts(form):
    return Changed(lambda observation, reward, *rest: (observation, form(reward, -1.0), *rest))


def as_dict(pay, toll):
    return {"toll": toll, "pay": pay}


def as_vector(pay, toll):
    return np.array([pay, toll])


class CompiledParts(CompiledPump):
    def step(self, *arguments):
        state, observation, reward, *rest = super().step(*arguments)
        return state, observation, as_dict(reward, -1.0), *rest


class TimeStepParts(py_environment.PyEnvironment):
    def __init__(self, form):
        super().__init__()
        self.form, self.pump = form, Pump()

    def observation_spec(self):
        return array_spec.BoundedArraySpec((1,), np.float32, 0, 2)

    action_spec = observation_spec

    def _reset(self):
        return time_step.restart(self.pump.reset(seed=0)[0])

    def _step(self, action):
        observation, reward, _, ended, _ = self.pump.step(action)
        kind = time_step.termination if ended else time_step.transition
        return kind(observation, self.form(reward, -1.0), outer_dims=())


BY_NAME, BY_PLACE = {"pay": 2, "toll": 0.5}, np.array([2, 0.5])


@pytest.mark.parametrize(
    ("env", "weights"),
    [
        (lambda: in_parts(as_dict), BY_NAME),
        (lambda: in_parts(as_vector), BY_PLACE),
        (CompiledParts, BY_NAME),
        (lambda: TimeStepParts(as_dict), BY_NAME),
        (lambda: TimeStepParts(as_vector), BY_PLACE),
    ],
)
def test_a_reward_is_the_weighted_sum_of_its_parts(env, weights):
    pay, toll = (f"reward/{name}" for name in (weights if isinstance(weights, dict) else (0, 1)))
    env = bx.Env(env, reward_weights=weights, constraints={toll: bx.Constraint(per_episode=-5, at_least=True)})
    result = bx.evaluate(steady, env, episodes=3)
    assert list(result.costs[toll]) == [-10] * 3 and result.exceeded == [toll] and (result.info_sums[pay] > 1).all()
    np.testing.assert_allclose(result.returns, 2 * result.info_sums[pay] - 5, atol=1e-5)


@pytest.mark.parametrize(
    ("weights", "words"),
    [((), "weigh them with Env.reward_weights="), ({"pay": 1}, "one weight for each part"), ([1, 1], "in a dict")],
)
def test_each_part_of_a_reward_needs_its_weight(weights, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.evaluate(steady, bx.Env(lambda: in_parts(as_dict), reward_weights=weights))

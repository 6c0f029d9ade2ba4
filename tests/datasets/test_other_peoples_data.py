"""Datasets that Minari wrote, beside an environment."""

import gymnasium as gym
import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, assert_same, learner_and_actor
from minari.data_collector import EpisodeBuffer

import bellmax as bx
from bellmax.datasets.reader import Dataset

pytestmark = pytest.mark.filterwarnings("ignore:`.*` is set to None", "ignore:env_spec is None")


@pytest.fixture(autouse=True)
def own_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def dataset(observation_space, action_space, observations, actions):
    ends = np.array([False, True])
    episode = EpisodeBuffer(
        0, observations=observations, actions=actions, rewards=np.ones(2), terminations=ends, truncations=~ends & ends
    )
    return minari.create_dataset_from_buffers(
        "data-v0", [episode], observation_space=observation_space, action_space=action_space
    )


class Force(gym.Env):
    observation_space = action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.float32([0]), {}


def forces(bound, value):
    data = dataset(
        Force.observation_space, Box(-bound, bound, (1,)), np.zeros((3, 1), "f"), np.full((2, 1), value, "f")
    )
    return next(Dataset(data, bx.make_envs(Force).spec).rollouts())


@pytest.mark.parametrize(("bound", "value"), [(100, 100), (100, 1.5), (1, 100)])
def test_actions_in_other_units_are_refused(bound, value):
    with pytest.raises(bx.BellmaxError, match="action is outside its space, float32"):
        forces(bound, value)


def test_actions_that_were_logged_before_clipping_are_clipped():
    with pytest.warns(bx.BellmaxWarning, match="is clipped"):
        rollout = forces(1, 1.5)
    assert rollout.action[rollout.valid].tolist() == [[1], [1]]


def test_a_rollout_with_an_amount_out_of_range_is_refused():
    learner, actor = learner_and_actor(bx.SAC(network=SMALL), "Pendulum-v1")
    rollout = actor.run(learner.collect_policy, length=3)
    rollout.action[1, 0] = 2.1
    with pytest.raises(bx.BellmaxError, match="at step 1 of environment 0, action is outside its space"):
        learner.learn(rollout)


class Unsorted(gym.Env):
    """Pays for each part of the action that repeats its part of the observation."""

    observation_space = Dict([("pos", Discrete(3)), ("goal", Discrete(2))])
    action_space = Dict([("pos", Discrete(3)), ("goal", Discrete(2))])
    shown = {"pos": 2, "goal": 1}

    def reset(self, *, seed=None, options=None):
        return self.shown, {}

    def step(self, action):
        return self.shown, sum(float(action[key] == self.shown[key]) for key in action), True, False, {}


@pytest.mark.thorough
def test_a_policy_from_a_dataset_fits_its_environment_in_any_order_of_keys():
    rows = [{key: np.full(count, value) for key, value in Unsorted.shown.items()} for count in (3, 2)]
    dataset(Unsorted.observation_space, Unsorted.action_space, *rows)
    evaluating = [bx.Evaluate(50, env=Unsorted)]
    run = bx.train(bx.BC(network=SMALL), dataset="data-v0", steps=100, triggers=evaluating, progress=False)
    assert run.policy.spec.action.keys == ("goal", "pos") and run.metrics["eval_return"] == 2

    def go_on(folder, steps):
        agent = bx.PPO(rollout_steps=8, epochs=1, learning_rate=1e-4)
        return bx.train(
            agent, Unsorted, steps=steps, start_from=run.policy, run_dir=folder, resume=True, progress=False
        ).policy

    go_on("parts", 30)
    assert_same(go_on("parts", 60), whole := go_on("whole", 60))
    assert bx.evaluate(whole, Unsorted).returns.mean() == 2

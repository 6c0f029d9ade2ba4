"""What `bellmax.tf_agents` offers, and the bandits and batches that are written with it."""

import copy
from typing import NamedTuple

import numpy as np
import pytest
from helpers import assert_same, random_steps

import bellmax as bx
from bellmax.tf_agents import array_spec, utils, wrappers
from bellmax.tf_agents import time_step as ts
from bellmax.tf_agents.array_spec import ArraySpec, BoundedArraySpec, add_outer_dims_nest, sample_spec_nest
from bellmax.tf_agents.bandit_py_environment import BanditPyEnvironment
from bellmax.tf_agents.py_environment import PyEnvironment
from bellmax.tf_agents.random_py_environment import RandomPyEnvironment

NUMBER = ArraySpec((1,), np.float32)
THREE = BoundedArraySpec((), np.int32, 0, 2)


class Rows(BanditPyEnvironment):
    """Walks through numbered rows. An action pays its own number times the row's."""

    def __init__(self, size=None):
        super().__init__(NUMBER, THREE)
        self.size = size
        self.shape = () if size is None else (size,)
        self.rows = np.arange(-(size or 1), 0).reshape(self.shape)
        self.paid = []

    def batched(self):
        return self.size is not None

    @property
    def batch_size(self):
        return self.size

    def _observe(self):
        self.previous = self.rows
        self.rows = self.rows + (self.size or 1)
        return np.asarray(self.rows, np.float32)[..., None]

    def _apply_action(self, action):
        assert action.shape == self.shape and action.dtype == np.int32
        self.paid.append(action * self.rows)
        return self.paid[-1]

    def compute_optimal_reward(self):
        return 2 * self.previous


class RowsByContext(Rows):
    def compute_optimal_reward(self, observation):
        return 2 * observation[..., 0]


class Clocks(PyEnvironment):
    """A batch whose members end at different times: the first truly, and the second by a time limit."""

    batched, batch_size = True, 2
    limits = np.array([2, 3])

    def observation_spec(self):
        return [{"time": NUMBER}]

    def action_spec(self):
        return THREE

    def get_info(self):
        return {"twice": 2 * self.time, "shared": np.asarray(7)}

    def _reset(self):
        self.time = np.zeros(2)
        return ts.restart([{"time": [[0], [0]]}], batch_size=2)

    def _step(self, action):
        self.time = np.where(self.time == self.limits, 0, self.time + 1)
        last = self.time == self.limits
        kind = np.where(last, ts.StepType.LAST, self.time > 0)
        return ts.TimeStep(kind, np.ones(2), np.where(last, [0, 0.25], 0.5), [{"time": self.time[:, None]}])


class Arms(BanditPyEnvironment):
    def __init__(self, batch_size):
        spec = {"global": NUMBER, "per_arm": ArraySpec((3, 2), float), "num_actions": BoundedArraySpec((), int, 1, 3)}
        super().__init__(spec, THREE)
        self.batched, self.batch_size = batch_size is not None, batch_size
        self.rng = np.random.default_rng(0)

    def _observe(self):
        self.shown = sample_spec_nest(self.observation_spec(), self.rng, [self.batch_size] if self.batched else [])
        self.shown["global"] = self.shown["num_actions"][..., None]
        return self.shown

    def _apply_action(self, action):
        return action < self.shown["num_actions"]


def noise(action=THREE, **options):
    return RandomPyEnvironment(NUMBER, action, **options)


def altered(env, **fields):
    """With other values in every step but the first."""
    step = env._step
    env._step = lambda action: step(action)._replace(**fields)
    return env


@pytest.mark.parametrize("size", [None, 1, 3])
def test_a_bandit_skips_no_context_and_loses_no_outcome(size):
    bandit = Rows(size)
    with bx.make_envs(bandit) as envs:
        steps = random_steps(envs, 9)
    assert steps.first[::2].all() and steps.terminated[1::2].all()
    assert (np.diff(steps.observation[::2].ravel()) == 1).all()
    assert steps.reward[1::2].ravel().tolist() == np.ravel(bandit.paid).tolist()


@pytest.mark.parametrize("size", [None, 1, 3])
@pytest.mark.parametrize("bandit", [Rows, RowsByContext])
def test_the_best_reward_is_that_of_the_context_acted_on(bandit, size):
    with bx.make_envs(bx.Env(bandit, args={"size": size}, info=("best_reward",))) as envs:
        steps = random_steps(envs, 5)
    assert steps.info["best_reward"][1::2].tolist() == (2 * steps.observation[::2, :, 0]).tolist()


@pytest.mark.parametrize("size", [None, 1, 4])
def test_a_wrapped_bandit_skips_no_context_either(size):
    bare, wrapped = Rows(size), Rows(size)
    assert_same(*(random_steps(bx.make_envs(env), 6) for env in (bare, wrappers.PyEnvironmentBaseWrapper(wrapped))))


@pytest.mark.parametrize("size", [None, 1, 4])
def test_a_method_gives_each_member_its_mask(size):
    env = Rows(size)
    env.action_masks = lambda: np.arange(3) != env.rows[..., None] % 3
    envs = bx.make_envs(env)
    steps = random_steps(envs, 6)
    assert (envs.spec.unpack(steps.mask) == (np.arange(3) != steps.observation % 3))[steps.first].all()
    assert envs.call("size") == [size] * (size or 1)


def test_a_batched_bandit_logs_its_regret():
    bandit = Rows(4)
    run = bx.train(bx.LinUCB(), bx.Env(bandit, info=("best_reward",)), steps=40, verdict=False)
    rows = np.arange(bandit.rows[0] - np.size(bandit.paid), bandit.rows[0])
    assert run.metrics["total_regret"] == pytest.approx(2 * rows.sum() - np.sum(bandit.paid))
    assert run.metrics["total_regret"] > 0


def test_an_episodic_environment_with_a_bandits_method_names_is_reset():
    class Walk(Rows):
        def _reset(self):
            return ts.restart([-5])

        def _step(self, action):
            return ts.termination([1], np.ones(1))

    with bx.make_envs(Walk) as envs:
        assert random_steps(envs, 3).observation.ravel().tolist() == [-5, 1, -5, 1]


def test_members_of_a_batch_end_and_discount_on_their_own():
    with bx.make_envs(bx.Env(Clocks, info=("twice", "shared"))) as envs:
        steps = random_steps(envs, 13)
    time = np.arange(14)[:, None] % [3, 4]
    assert (steps.observation[0]["time"][..., 0] == time).all()
    assert (steps.first == (time == 0)).all() and (steps.reward == (time > 0)).all()
    assert (steps.terminated == (time == [2, -1])).all() and (steps.truncated == (time == [-1, 3])).all()
    assert steps.discount[:4, 1].tolist() == [1, 0.5, 0.5, 0.25]
    assert (steps.info["twice"] == 2 * time).all() and (steps.info["shared"] == 7).all()


def test_a_batch_of_one_is_a_single_environment_in_workers_and_on_resuming():
    with (
        bx.make_envs(noise, num_envs=2) as single,
        bx.make_envs(lambda: noise(batch_size=1), num_envs=2, workers=1) as one,
    ):
        assert_same(random_steps(single, 30), random_steps(one, 30))
        one.restore(single.snapshot())  # It would warn, which the tests take for an error.


def test_a_seeded_batch_repeats_and_stays_open_for_its_owner():
    batch = noise(batch_size=3)
    batch.close = pytest.fail
    with bx.make_envs(batch, workers=2) as envs:
        assert (envs.num_envs, envs.workers) == (3, 0)
        assert_same(random_steps(envs, 20), random_steps(envs, 20))


@pytest.mark.parametrize("size", [None, 1, 4])
@pytest.mark.parametrize("as_set", [False, True])
def test_only_the_arms_in_use_are_legal(size, as_set):
    declared = {"sets": {"per_arm": bx.Set(present="num_actions")}, "choices": {"action": bx.Choice(among="per_arm")}}
    with bx.make_envs(bx.Env(Arms, args={"batch_size": size}, **(declared if as_set else {}))) as envs:
        steps = random_steps(envs, 20)
    in_use = np.arange(3) < steps.observation["global"]
    assert (envs.spec.unpack(steps.mask) == in_use).all() and not in_use.all()
    assert steps.reward[1::2].all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: altered(noise(), reward=np.ones(2)), r"shape \(2,\).*reward_weights.*batched and batch_size"),
        (lambda: altered(noise(batch_size=2), reward=np.ones((2, 3))), r"shape \(2, 3\).*reward_weights"),
        (lambda: altered(noise(), reward={"cost": 1}), r"parts \['cost'\].*reward_weights"),
        (lambda: altered(noise(batch_size=2), reward=1.0), "reward must have one number for each of 2 members"),
        (lambda: altered(noise(batch_size=2), observation=[0]), r"observation must have the shape \(2, 1\)"),
        (lambda: altered(Clocks(), observation=[{}]), r'observation\[0\]\["time"\] is in the spec, but is missing'),
        (lambda: altered(Clocks(), step_type=[1, 2]), "Member 1 of the batch went on after its last step"),
        (lambda: altered(Clocks(), step_type=[1, 0]), "began a new episode before"),
        (lambda: altered(Arms(2), observation={"num_actions": [1, 4]}), "a count from 0 to 3"),
        (lambda: bx.Env(Clocks, wrappers=["TimeLimit(2)"]), "cannot wrap a batch of 2"),
        (lambda: bx.Env(noise, wrappers=[lambda env: wrappers.TimeLimit(env, 2)]), "takes Gymnasium's wrappers"),
        (lambda: wrappers.TimeLimit(Clocks(), 2), "TimeLimit follows one episode"),
        (lambda: wrappers.ActionRepeat(noise(), 0), "times must be 1 or more"),
        (lambda: wrappers.ActionDiscretizeWrapper(noise(NUMBER), 3), "finite bounds"),
        (lambda: noise(batch_size=2, reward_fn=lambda *_: 1), r"reward_fn must return the shape \(2,\)"),
    ],
)
def test_a_fault_is_named(make, message):
    with pytest.raises(bx.BellmaxError, match=message), bx.make_envs(make()) as envs:
        random_steps(envs, 3)


def test_the_base_class_hides_no_method_of_a_later_base_or_an_inner_environment():
    class Score(NamedTuple):
        points: int

    class Game:
        def get_info(self):
            return Score(3)

    class Mixed(Rows, Game): ...

    class Passing(Rows):
        def __getattr__(self, name):
            return getattr(Game(), name)

    for make in (Mixed, Passing):
        with bx.make_envs(bx.Env(make, info=("points",))) as envs:
            assert random_steps(envs, 1).info["points"].ravel().tolist() == [3, 3]


def test_steps_take_their_batch_from_the_reward():
    assert ts.restart(0, batch_size=2).is_first().tolist() == [True, True]
    assert ts.restart(0, 2, reward_spec=NUMBER).reward.shape == (2, 1)
    assert ts.termination(0, [1, 2]).discount.tolist() == [0, 0]
    assert ts.transition(0, [1, 2], [0.5, 1]).step_type.tolist() == [1, 1]
    assert ts.truncation(0, 1).is_last() is True


def test_specs_are_derived_and_sampled():
    assert ArraySpec.from_array(np.zeros((2, 3), np.int8)) == ArraySpec((2, 3), np.int8)
    assert ArraySpec.from_spec(THREE) == ArraySpec((), np.int32)
    assert BoundedArraySpec.from_spec(ArraySpec((), np.uint8)) == BoundedArraySpec((), np.uint8, 0, 255)
    assert add_outer_dims_nest({"a": [THREE]}, (4,)) == {"a": [BoundedArraySpec((4,), np.int32, 0, 2)]}
    amounts = BoundedArraySpec((3,), np.float32, [2, 5, -np.inf], [4, np.inf, -5])
    labels, drawn = sample_spec_nest((THREE, amounts), np.random.RandomState(0), (500,))
    assert set(labels) == {0, 1, 2} and (labels.dtype, drawn.dtype) == (np.int32, np.float32)
    assert drawn.mean(0) == pytest.approx([3, 5.8, -5.8], abs=0.1)


@pytest.mark.parametrize(("chance", "length"), [(1, 2), (0, 4)])
def test_random_episodes_keep_to_their_durations(chance, length):
    with bx.make_envs(noise(episode_end_probability=chance, min_duration=2, max_duration=4)) as envs:
        assert np.flatnonzero(random_steps(envs, 2 * length + 1).last).tolist() == [length, 2 * length + 1]


def test_validation_plays_its_episodes_with_legal_actions():
    bandit = Rows(2)
    utils.validate_py_environment(bandit, 6, lambda observation: (observation, [[0, 0, 1], [1, 0, 0]]))
    assert np.sign(bandit.paid)[1:].tolist() == [[1, 0], [1, 0]]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"observation": np.zeros(1)}, r"observation is float64 of the shape \(1,\), and its spec says float32"),
        ({"reward": np.zeros(1, np.float32)}, r"reward is float32 of the shape \(1,\)"),
        ({"discount": np.float32(2)}, "discount must be from 0.0 to 1.0, but is 2.0"),
    ],
)
def test_validation_names_what_breaks_its_spec(fields, message):
    with pytest.raises(ValueError, match=message):
        utils.validate_py_environment(altered(noise(), **fields))


def test_wrappers_repeat_discretize_and_limit():
    def make():
        amount = BoundedArraySpec((1,), np.float32, -1, 2)
        env = noise(amount, episode_end_probability=0, discount=0.5, reward_fn=lambda _, action, __: action[0])
        return wrappers.ActionDiscretizeWrapper(wrappers.ActionRepeat(wrappers.TimeLimit(env, 5), 2), 3)

    env = copy.deepcopy(make())
    assert env.action_spec() == THREE and env.duration == 5
    env.reset()
    steps = [env.step(action) for action in (0, 1, 2, 0)]
    assert [step.reward for step in steps] == [-2, 1, 2, 0]
    assert [step.step_type for step in steps] == [1, 1, 2, 0]
    with bx.make_envs(make) as envs:
        played = random_steps(envs, 3)
        assert_same(played, random_steps(envs, 3))
    assert played.truncated[3] and played.discount[3] == 0.5


def test_a_spec_counts_its_values():
    assert THREE.num_values == 3 and list(range(THREE.num_values)) == [0, 1, 2]
    assert BoundedArraySpec((2,), np.int8, -128, [127, 0]).num_values.tolist() == [256, 129]
    assert BoundedArraySpec((), np.float32, 0, 1).num_values is None
    assert array_spec.is_discrete(THREE) and array_spec.is_continuous(NUMBER) and not array_spec.is_bounded(NUMBER)
    assert THREE.replace(minimum=None, maximum=1).num_values == 2
    assert BoundedArraySpec.from_spec(THREE, name="arm").name == "arm"


def test_a_spec_checks_shape_dtype_bounds_and_nesting():
    values = (np.int32(2), np.array(0, np.int32), np.int32(3), 1, np.int32([1]), [1], None)
    assert list(map(THREE.check_array, values)) == [True, True, False, False, False, False, False]
    assert NUMBER.check_array(np.float32([9])) and not NUMBER.check_array(np.float64([9]))
    nest = {"a": THREE, "b": (NUMBER,)}
    sample = sample_spec_nest(nest, np.random.RandomState(0))
    assert array_spec.check_arrays_nest(sample, nest)
    assert THREE.check_array(array_spec.sample_bounded_spec(THREE, np.random.RandomState(0)))
    for wrong in (sample | {"c": 1}, sample | {"b": sample["b"] * 2}, sample | {"a": np.int32(5)}):
        with pytest.raises(ValueError, match="does not fit"):
            array_spec.assert_arrays_spec_nest(wrong, nest)


@pytest.mark.parametrize(
    ("make", "kind", "discount"), [(ts.transition, 1, 1), (ts.termination, 2, 0), (ts.truncation, 2, 1)]
)
def test_outer_dims_give_the_shape_of_the_batch(make, kind, discount):
    step = make(np.zeros((3, 1)), np.ones((3, 1)), outer_dims=[3])
    assert step.step_type.tolist() == [kind] * 3 and step.discount.tolist() == [discount] * 3
    assert make(np.zeros(1), np.ones(1), outer_dims=()).step_type.shape == ()


def test_a_wrapper_passes_on_the_state_and_a_subclass_decides_when_to_reset():
    class Kept(RandomPyEnvironment):
        def get_state(self):
            return 7

        def should_reset(self, current_time_step):
            return True

    env = wrappers.TimeLimit(Kept(NUMBER), 5)
    assert env.get_state() == 7 and env.discount_spec().maximum == 1
    assert env.reset().is_first() and env.step(()).is_first()
    with pytest.raises(NotImplementedError):
        env.set_state(7)

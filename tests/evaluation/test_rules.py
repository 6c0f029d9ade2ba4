"""A rule goes wherever a policy does, and plays as it would in a plain loop."""

import functools

import gymnasium as gym
import numpy as np
import plants
import pytest
from environments import CompiledCounter, Counter, Masked, Mishap
from gymnasium.spaces import Box, Discrete, Sequence
from helpers import SMALL, learner_and_actor, scrambled
from parlour import InRotation
from plants import Integrator, Tank, by_hand, by_simulator, proportional, vector
from workshop import workshop

import bellmax as bx
from bellmax.envs import CartPole

NOUGHTS = "pettingzoo/classic/tictactoe-v3"
LAYOUTS = [{"num_envs": 3}, {"num_envs": 1}, {"num_envs": 4, "workers": 2}]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(("rule", "extras"), [(Integrator(), ()), (proportional, ()), (by_simulator, ("env", "info"))])
def test_a_rule_scores_as_in_a_plain_loop(rule, extras, layout):
    result = bx.evaluate(rule, Tank, episodes=7, seed=3, **layout)
    np.testing.assert_allclose(result.returns, by_hand(rule, Tank(), result.seeds, extras), rtol=1e-6)
    assert result.seeds.tolist() == bx.evaluate("random", Tank, episodes=7, seed=3).seeds.tolist()
    assert len(set(result.seeds)) == 7


@pytest.mark.parametrize("mode", list(gym.vector.AutoresetMode))
def test_so_it_does_in_a_vector_environment(mode):
    for rule, extras in (Integrator(), ()), (by_simulator, ("env", "info")):
        result = bx.evaluate(rule, vector(autoreset_mode=mode), episodes=7)
        np.testing.assert_allclose(result.returns, by_hand(rule, Tank(), result.seeds, extras), rtol=1e-6)


@pytest.mark.parametrize("given", ["plants:Integrator", Integrator, Integrator().__call__])
def test_a_class_its_name_or_a_method_stands_for_the_object(given):
    result = bx.evaluate(given, Tank, episodes=5)
    np.testing.assert_allclose(result.returns, by_hand(Integrator(), Tank(), result.seeds), rtol=1e-6)


@pytest.mark.parametrize("rule", [lambda env: proportional([env.level]), lambda env, seen, gain=1: proportional(seen)])
def test_the_environment_may_be_the_first_parameter(rule):
    np.testing.assert_array_equal(bx.evaluate(rule, Tank).returns, bx.evaluate(proportional, Tank).returns)


def test_a_rule_sees_the_environments_own_observations_and_its_object_is_left_alone():
    seen, expected, controller = [], [], Integrator()
    result = bx.evaluate(lambda observation: seen.append(observation) or [1.0], Tank, episodes=5, num_envs=4)
    by_hand(lambda observation: expected.append(observation) or [1.0], Tank(), result.seeds)
    np.testing.assert_array_equal(seen, expected)  # in 64 bits, and one episode after another
    bx.evaluate(controller, Tank)
    assert controller.total == 0


def sampler(env):
    return scrambled(learner_and_actor(bx.PPO(network=SMALL), env)[0].policy).sampled()


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("env", [Tank, CartPole, NOUGHTS, "pgx/tic_tac_toe"])
def test_random_draws_depend_on_the_seed_and_not_on_the_batch(env):
    options = {"opponent": "random"} if isinstance(env, str) else {}
    for player in "random", sampler(env):
        one, three, other = (
            bx.evaluate(player, env, episodes=14, seed=seed, num_envs=count, **options)
            for seed, count in ((0, 1), (0, 3), (1, 3))
        )
        np.testing.assert_allclose(one.returns, three.returns, rtol=1e-4)
        assert one.lengths.tolist() == three.lengths.tolist() != other.lengths.tolist()


def test_an_episode_that_a_worker_died_in_is_played_again(tmp_path):
    with pytest.warns(bx.BellmaxWarning, match="Restart 1"):
        env = functools.partial(lambda marker: Mishap(Tank(), 15, marker), tmp_path / "died")
        result = bx.evaluate(
            lambda seen, env: proportional([env.unwrapped.level]), env, episodes=4, num_envs=1, workers=1
        )
    np.testing.assert_allclose(result.returns, by_hand(proportional, Tank(), result.seeds), rtol=1e-6)


@pytest.mark.parametrize(
    ("rule", "env", "words"),
    [
        (lambda seen: 1 / 0, Tank, r"The rule <lambda> raised ZeroDivisionError"),
        (lambda: 0, Tank, r"The rule <lambda> raised TypeError"),
        (lambda seen: None, Tank, r"The rule <lambda> answered None: action must be numbers"),
        (lambda seen: [np.nan], Tank, r"The rule <lambda> answered \[nan\]: action must be finite"),
        (lambda seen: 0, lambda: Masked("info"), r"The rule <lambda> answered 0: the action is masked out"),
        (lambda seen: 7, Counter, r"The rule <lambda> answered 7: action must be choice"),
        (lambda seen, env: 0, CompiledCounter, r"asks for env=, and the members of a compiled environment"),
        ("plants:proportionl", Tank, "Did you mean 'proportional'"),
        ("plants:TOTAL", Tank, "plants:TOTAL cannot be called"),
        (bx.PPO(), Tank, "The policy to evaluate must be a policy, "),
    ],
)
def test_a_fault_is_named_as_the_rules(rule, env, words):
    with pytest.raises(bx.BellmaxError, match=words):
        bx.evaluate(rule, env)


def test_a_fault_in_a_worker_keeps_its_traceback():
    with pytest.raises(bx.BellmaxError, match=r"(?s)The rule <lambda> raised AttributeError.*Traceback.*in <lambda>"):
        bx.evaluate(lambda seen, env: env.levl, Tank, workers=1)


def test_a_bare_number_will_do_and_one_beyond_the_bounds_is_clipped():
    with pytest.warns(bx.BellmaxWarning, match="outside the bounds"):
        result = bx.evaluate(lambda seen: 6 - seen[0], Tank)
    np.testing.assert_allclose(result.returns, by_hand(proportional, Tank(), result.seeds), rtol=1e-6)


@pytest.mark.parametrize("way", ["info", "observation", "method"])
def test_a_rule_gets_the_mask_if_it_asks(way):
    masks = []
    bx.evaluate(lambda seen, mask: masks.append(mask.tolist()) or 1, lambda: Masked(way), episodes=2)
    bx.evaluate("random", lambda: gym.vector.SyncVectorEnv([lambda: Masked(way)] * 3), episodes=4)
    assert masks and all(mask == [0, 1, 0, 1] for mask in masks)


class Queue(gym.Env):
    """Pays the chosen number, of one to three."""

    observation_space, action_space = Sequence(Box(0, 1, ())), Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items = tuple(self.np_random.random(self.np_random.integers(1, 4), np.float32))
        return self.items, {}

    def step(self, action):
        return self.items, float(self.items[action]), True, False, {}


def test_sets_come_unpadded_also_to_an_opponent():
    def largest(items, mask):
        assert type(items) is tuple and mask.tolist() == [1] * len(items)
        return np.argmax(items)

    declared = {"choices": {"action": bx.Choice(among="observation")}}
    result = bx.evaluate(largest, bx.Env(Queue, **declared), episodes=9)
    np.testing.assert_allclose(result.returns, [max(Queue().reset(seed=int(seed))[0]) for seed in result.seeds])
    game = bx.Env(lambda: InRotation([Queue] * 2), seats=["seat_1"], **declared)
    assert len(bx.evaluate("random", game, opponent=largest, episodes=3).returns) == 3


def test_dependent_choices_among_graphs_work_by_rule_and_at_random():
    def dispatch(seen, env):
        job = int(np.flatnonzero(seen["waiting"])[0])
        return {"job": job, "machine": env.able[job].argmax(), "helpers": [0, len(seen["helpers"]) - 1]}

    for rule in dispatch, "random":  # The workshop asserts that each action is legal.
        assert bx.evaluate(rule, workshop(), episodes=6).lengths.tolist() == [3] * 6


def test_a_rule_plays_a_compiled_environment_as_a_policy_does():
    policy = scrambled(learner_and_actor(bx.PPO(network=SMALL), CartPole)[0].policy)
    by_rule, itself = (bx.evaluate(each, CartPole, episodes=6) for each in (plants.acting(policy), policy))
    assert by_rule.lengths.tolist() == itself.lengths.tolist() and len(set(itself.lengths)) > 1


def first_free(seen):
    return int(seen["action_mask"].argmax())


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize(("game", "workers"), [(NOUGHTS, 0), (NOUGHTS, 2), ("pgx/tic_tac_toe", 0)])
def test_a_rule_takes_each_seat_of_a_game_in_turn(game, workers):
    """Whoever opens and takes the first free cell wins with the fourth move, if the other does the same."""
    result = bx.evaluate(first_free, game, opponent=first_free, episodes=6, num_envs=4, workers=workers)
    assert result.returns.tolist() == [1, -1] * 3 and result.lengths.tolist() == [4, 3] * 3
    assert bx.evaluate(first_free, game, opponent="self", episodes=2).returns.tolist() == [0, 0]


def test_the_seeds_of_a_game_are_those_that_its_reset_got():
    result = bx.evaluate(proportional, lambda: InRotation([Tank]), episodes=3)
    np.testing.assert_allclose(result.returns, by_hand(proportional, Tank(), result.seeds), rtol=1e-5)


def test_an_opponent_with_reset_starts_each_game_afresh():
    game = bx.Env(lambda: InRotation([Tank] * 2), seats=["seat_0"])
    results = [bx.evaluate(proportional, game, opponent=Integrator(), episodes=5, num_envs=count) for count in (1, 3)]
    np.testing.assert_array_equal(*(result.opponent_returns for result in results))


def test_a_rules_episodes_feed_a_dataset_and_a_learner():
    envs = bx.make_envs(Tank, num_envs=2)
    with bx.DatasetWriter("tank", envs.spec) as writer:
        rollout = bx.Actor(envs, observers=[writer]).run(Integrator(), episodes=5)
    learner = bx.Learner(bx.BC(network=SMALL, batch_size=8), envs.spec)
    assert rollout.steps.last.sum() == 5 and learner.learn(rollout) is not None
    run = bx.train(bx.BC(network=SMALL, batch_size=8), Tank, dataset="tank", steps=200, baseline=Integrator())
    assert len(run.comparison.seeds) >= 2
    with pytest.raises(bx.BellmaxError, match="rollout"):
        bx.Learner(bx.PPO(network=SMALL), envs.spec).learn(rollout)

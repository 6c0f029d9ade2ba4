"""Episodes that are under way never share the state of a rule, or else a message says so."""

import threading

import numpy as np
import plants
import pytest
from plants import Integrator, Tank, by_hand, proportional, vector

import bellmax as bx
from bellmax.envs.rule_images import RuleImage, parts_within

EARLIER = "depend on earlier episodes"


def closure():
    total = 0.0

    def rule(observation):
        nonlocal total
        total += 0.1 * (5 - observation[0])
        return np.clip([1 + total], 0, 4)

    return rule


def latch():
    """Its state first changes in the middle of an episode."""
    is_full = False

    def rule(observation):
        nonlocal is_full
        is_full = is_full or observation[0] > 9
        return [0.0 if is_full else 2.3]

    return rule


class InPlace:
    """Its state is an array, and it answers with another that it reuses."""

    def __init__(self):
        self.total, self.answer = np.zeros(1), np.zeros(1)

    def reset(self):
        self.total[:] = 0

    def __call__(self, observation):
        self.total += 0.1 * (5 - observation[0])
        return np.clip(1 + self.total, 0, 4, out=self.answer)


class OverAGlobal:
    def reset(self):
        plants.TOTAL[0] = 0.0

    def __call__(self, observation):
        return plants.with_global_state(observation)


class OverClosures:
    def __init__(self):
        total = 0.0

        def step(observation):
            nonlocal total
            total += 0.1 * (5 - observation[0])
            return np.clip([1 + total], 0, 4)

        def clear():
            nonlocal total
            total = 0.0

        self.reset, self.step = clear, step

    def __call__(self, observation):
        return self.step(observation)


@pytest.mark.parametrize(("kind", "words"), [(OverAGlobal, "in a global"), (OverClosures, "share a variable")])
def test_state_that_copies_would_share_plays_in_turn_or_else_gets_a_message(kind, words):
    result = bx.evaluate(kind(), vector(), episodes=7)
    np.testing.assert_allclose(result.returns, by_hand(kind(), Tank(), result.seeds), rtol=1e-6)
    with pytest.warns(bx.BellmaxWarning, match=words):
        bx.Actor(bx.make_envs(Tank, num_envs=2)).run(kind(), length=3)


def module_function():
    plants.TOTAL[0] = 0.0
    return plants.with_global_state


def other_module():
    module_function()
    return lambda observation: plants.with_global_state(observation)


@pytest.mark.parametrize("env", [Tank, vector()], ids=["single", "vector"])
@pytest.mark.parametrize("fresh", [closure, module_function, other_module])
def test_state_without_reset_gets_a_message_and_plays_one_episode_after_another(fresh, env):
    with pytest.warns(bx.BellmaxWarning, match=EARLIER):
        result = bx.evaluate(fresh(), env, episodes=6, num_envs=3)
    np.testing.assert_allclose(result.returns, by_hand(fresh(), Tank(), result.seeds), rtol=1e-6)


@pytest.mark.parametrize("fresh", [closure, module_function, other_module, Integrator, InPlace, latch])
def test_an_actor_gives_each_environment_its_own_state_and_keeps_it_between_runs(fresh):
    actor, rule = bx.Actor(bx.make_envs(Tank, num_envs=3)), fresh()
    rollouts = [actor.run(rule, length=4) for _ in range(2)]
    for column in range(3):
        alone = fresh()
        for rollout in rollouts:
            expected = [np.array(alone(seen)) for seen in rollout.steps.observation[:-1, column]]
            np.testing.assert_allclose(rollout.action[:, column], expected, rtol=1e-5)


def test_state_that_cannot_be_copied_is_not_shared_or_else_gets_a_message():
    def fresh():
        flows = (step % 4 for step in range(999))
        return lambda _: [next(flows)]

    result = bx.evaluate(fresh(), vector(), episodes=6)
    np.testing.assert_allclose(result.returns, by_hand(fresh(), Tank(), result.seeds), rtol=1e-6)
    with pytest.warns(bx.BellmaxWarning, match="holds a generator, which cannot be copied"):
        bx.Actor(bx.make_envs(Tank, num_envs=2)).run(fresh(), length=2)


def test_a_rule_that_only_counts_or_draws_gets_no_message():
    calls, random, lock = [], np.random.default_rng(0), threading.Lock()

    def noisy(observation):
        with lock:
            calls.append(1)
        return [random.uniform(0, 4)]

    assert bx.evaluate(noisy, Tank, episodes=4).lengths.sum() == len(calls)


def test_a_rule_may_close_over_the_one_environment():
    tank = Tank()
    result = bx.evaluate(lambda _: proportional([tank.level]), tank, episodes=4)
    np.testing.assert_allclose(result.returns, by_hand(proportional, Tank(), result.seeds), rtol=1e-6)


def test_a_rule_may_hold_a_part_of_it_and_one_that_holds_another_environment_gets_a_message():
    class Handle:
        __dict__ = property()  # As with some extension types, `vars` fails on it.

    class Gauged(Tank):
        def __init__(self):
            super().__init__()
            self.gauge, self.solver = {}, Handle()

        level = property(lambda self: self.gauge["level"], lambda self, level: self.gauge.update(level=level))

    class Reader(Integrator):
        def __call__(self, _):
            return super().__call__([self.gauge["level"]])

    tank, reader = Gauged(), Reader()
    reader.gauge = gauge = tank.gauge
    for rule, twin in (reader, Integrator()), (lambda _: proportional([gauge["level"]]), proportional):
        result = bx.evaluate(rule, tank, episodes=4)
        np.testing.assert_allclose(result.returns, by_hand(twin, Tank(), result.seeds), rtol=1e-6)
    with pytest.warns(bx.BellmaxWarning, match="holds an environment other than the one that it plays in"):
        bx.evaluate(lambda _: proportional([tank.level]), Tank)


def test_objects_that_the_simulator_drops_are_not_mistaken_for_the_rules():
    """Python gives their ids to new objects."""
    tank = Tank()
    tank.jobs = [{"due": [number]} for number in range(300)]
    live = parts_within([tank])
    before = RuleImage(proportional, live).data
    tank.jobs.clear()
    assert RuleImage(proportional, live).data == before

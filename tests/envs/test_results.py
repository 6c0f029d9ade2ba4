"""What an environment returns is read rightly, doubted once, or refused by name, however it is run."""

import sys
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import CompiledCounter, Counter, Fixed, Game, Scripted, SilentVector
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import SMALL, assert_same, learner_and_actor, random_steps

import bellmax as bx
from bellmax.agents.base import Collection
from bellmax.distributed.collector import RemoteCollector
from bellmax.distributed.hosting import SentPolicy
from bellmax.envs import RandomEnv
from bellmax.storage import migrations
from bellmax.tf_agents import array_spec
from bellmax.tf_agents import time_step as ts

PPO = bx.PPO(network=SMALL, rollout_steps=16, epochs=1)


def messages_of(work):
    with warnings.catch_warnings(record=True, action="always", category=bx.BellmaxWarning) as caught:
        work()
    return [str(warning.message) for warning in caught if warning.category is bx.BellmaxWarning]


def play(env, steps=6, **options):
    with bx.make_envs(env, **options) as envs:
        return random_steps(envs, steps)


def train(env, agent=PPO, steps=300, **options):
    return bx.train(agent, env, steps=steps, num_envs=2, progress=False, **options)


def changing(**changes):
    """Replaces parts of a step's result, each by a function of it."""
    names = ("observation", "reward", "terminated", "truncated", "info")
    return lambda *result: tuple(changes.get(name, lambda x: x)(part) for name, part in zip(names, result, strict=True))


class Changed(Counter):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, action):
        return self.change(*super().step(action))


class ChangedCompiled(CompiledCounter):
    def __init__(self, change):
        super().__init__()
        self.change = change

    def step(self, state, action, key):
        state, *result = super().step(state, action, key)
        return state, *self.change(*result, {})[:4]


class ChangedVector(gym.vector.VectorEnv):
    num_envs = 1
    single_observation_space, single_action_space = Counter.observation_space, Counter.action_space

    def __init__(self, change):
        self.change, self.inner = change, SyncVectorEnv([Counter])

    def reset(self, **options):
        return self.inner.reset(**options)

    def step(self, action):
        *result, _ = self.inner.step(action)
        return [[part] for part in self.change(*(column[0] for column in result), {})]


class ChangedOldGym:
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, change):
        self.inner = Changed(change)

    def reset(self):
        return self.inner.reset()[0]

    def step(self, action):
        observation, reward, _, done, _ = self.inner.step(action)
        return observation, reward, done, {"TimeLimit.truncated": True}


KINDS = [Changed, ChangedCompiled, ChangedVector, ChangedOldGym]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: ([x],), lambda x: 1.0 * x])
def test_one_element_is_unwrapped(kind, wrap):
    assert_same(play(partial(kind, changing(reward=wrap, terminated=wrap, truncated=wrap))), play(Counter))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("flag", ["False", "", [False, False], [], {"lives": 3}, {}])
def test_any_other_flag_is_refused_by_name(kind, flag):
    with pytest.raises(bx.BellmaxError, match="truncated must be True or False"):
        play(partial(kind, changing(truncated=lambda _: flag)))


def test_swapped_results_are_refused_with_the_right_order():
    with pytest.raises(bx.BellmaxError, match=r"step 2: truncated must .* terminated, truncated, info"):
        play(lambda: Scripted(lambda *result: (*result[:3], result[4], result[3])), workers=1)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("kind", "workers"), [(Changed, 0), (Changed, 1), (ChangedVector, 0)])
@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"terminated": lambda _: None}, "terminated is None"),
        ({"truncated": lambda flag: 2.0 * flag}, "truncated is a number other"),
        ({"info": lambda _: "fine"}, "info is of the type str"),
    ],
)
def test_what_worked_by_chance_goes_on_with_one_warning(kind, workers, changes, words):
    def work():
        assert_same(play(partial(kind, changing(**changes)), workers=workers), play(Counter))

    (message,) = messages_of(work)
    assert words in message


@pytest.mark.parametrize("kind", [Changed, ChangedVector])
def test_info_may_be_none_unless_a_key_is_kept(kind):
    make = partial(kind, changing(info=lambda _: None))
    assert_same(play(make), play(Counter))
    with pytest.raises(bx.BellmaxError, match=r"step 1: info must be a dict to keep \['count'\] from it, but is None"):
        play(bx.Env(make, info=("count",)))


@pytest.mark.parametrize("kind", [Changed, ChangedVector])
def test_a_kept_value_is_one_number(kind):
    def keeping(value):
        return bx.Env(partial(kind, changing(info=lambda _: {"cost": value})), info=("cost",))

    assert play(keeping(np.array([3.0]))).info["cost"][1] == 3
    with pytest.raises(bx.BellmaxError, match=r'info\["cost"\] must be one number to be kept, but is None'):
        play(keeping(None))


@pytest.mark.parametrize("value", [np.inf, -1e300])
def test_a_kept_value_that_cannot_be_logged_is_named(value):
    env = bx.Env(partial(Changed, changing(info=lambda _: {"cost": value})), info=("cost",))
    (message,) = messages_of(lambda: train(env))
    assert 'info["cost"] is infinite' in message


@pytest.mark.parametrize(("key", "workers", "hint"), [("cuont", 1, "Did you mean 'count'"), ("cash", 0, "are: count")])
def test_a_kept_key_that_never_comes_is_named(key, workers, hint):
    (message,) = messages_of(lambda: train(bx.Env(Counter, info=(key,)), workers=workers))
    assert f'info["{key}"]' in message and hint in message


def test_a_rare_key_and_an_infinity_inside_an_episode_are_healthy():
    class Late(Counter):
        steps = 0

        def step(self, action):
            self.steps += 1
            *result, _ = super().step(action)
            return *result, {"best": 1 if result[3] else np.inf} | ({"won": 1} if self.steps == 140 else {})

    assert train(bx.Env(Late, info=("best", "won"))).metrics["info/won"] == 1


class Quitting(Counter):
    def __init__(self, where):
        super().__init__()
        self.where = where
        self.quit_in("init")

    def quit_in(self, place):
        if place == self.where:
            sys.exit(0)

    def reset(self, **options):
        self.quit_in("reset")
        return super().reset(**options)

    def step(self, action):
        self.quit_in("step")
        return super().step(action)

    def close(self):
        self.quit_in("close")


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("where", ["init", "reset", "step"])
@pytest.mark.parametrize("way", ["here", "worker", "vector"])
def test_an_exit_is_an_error(where, way):
    make = partial(Quitting, where)
    with pytest.raises(bx.BellmaxError, match=r"called sys.exit\(0\)"):
        play((lambda: SyncVectorEnv([make])) if way == "vector" else make, workers=int(way == "worker"))


def test_an_exit_on_import_or_while_tracing_is_an_error_and_one_on_closing_is_not(tmp_path, monkeypatch):
    (tmp_path / "quitting.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    for env in ("quitting:Env", ChangedCompiled(lambda *_: sys.exit())):
        with pytest.raises(bx.BellmaxError, match=r"called sys.exit\(None\)"):
            play(env)
    play(partial(Quitting, "close"))


def test_a_step_type_is_read_or_refused():
    class Typed:
        def __init__(self, kind):
            self.kind = kind

        def observation_spec(self):
            return array_spec.BoundedArraySpec((), np.int32, 0, 1)

        action_spec = observation_spec

        def reset(self):
            return ts.restart(0)

        def step(self, action):
            return ts.TimeStep(self.kind, 1.0, 0.0 if self.kind == [2] else 1.0, 0)

    assert play(Typed([2])).terminated[1]
    for kind in ("last", None, 3):
        with pytest.raises(bx.BellmaxError, match="step_type must be"):
            play(Typed(kind))


class FixedCompiled(bx.CompiledEnv):
    def __init__(self, action_space, mask):
        self.action_space, self.mask = action_space, np.array(mask)
        self.observation_space = Dict(x=Box(0, 1, ()), action_mask=MultiBinary(self.mask.shape))

    def reset(self, key):
        return 0, {"x": 0.0, "action_mask": self.mask}

    def step(self, state, action, key):
        return *self.reset(key), 0.0, True, False


WAYS = {
    "here": lambda *arguments: play(partial(Fixed, *arguments), num_envs=2),
    "workers": lambda *arguments: play(partial(Fixed, *arguments), num_envs=2, workers=2),
    "vector": lambda *arguments: play(SyncVectorEnv([partial(Fixed, *arguments)] * 2)),
    "compiled": lambda *arguments: play(FixedCompiled(*arguments)),
}
SORTED = Dict({"verb": Discrete(2), "target": Discrete(3)})


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("space", "mask", "words"),
    [
        (SORTED, [1, 0, 0, 0, 1], """3 for 'target', then 2 for 'verb'. To be sure, give it as a dict: {"target":"""),
        (MultiDiscrete([2, 3]), [[0, 1, 1], [1, 0, 0]], "table of legal combinations"),
    ],
)
def test_a_mask_that_may_mean_something_else_is_doubted_once(way, space, mask, words):
    (message,) = messages_of(lambda: WAYS[way](space, mask))
    assert words in message


@pytest.mark.parametrize(
    ("space", "mask", "doubts"),
    [
        (Tuple([Discrete(2), SORTED]), [1] * 7, 1),
        (MultiDiscrete([3, 2]), np.array([[1, 0], [0, 1], [1, 0]]), 1),
        (MultiDiscrete([2, 3]), [[0, 1, 0], [1, 0, 1]], 0),
        (SORTED, {"verb": [1, 0], "target": [0, 0, 1]}, 0),
        (Dict([("verb", Discrete(2)), ("target", Discrete(3))]), [1, 0, 0, 0, 1], 0),
        (Dict({"force": Box(0, 1), "verb": Discrete(2)}), [1, 0], 0),
    ],
)
def test_only_an_ambiguous_mask_is_doubted(space, mask, doubts):
    assert len(messages_of(lambda: WAYS["here"](space, mask))) == doubts
    play(RandomEnv(Box(0, 1), space, masked=True), 30)


@pytest.mark.parametrize(("reward", "info"), [(100.0, {}), (0.0, {"final_observation": [None, None]})])
def test_a_vector_that_resets_in_the_same_step_in_silence_is_doubted(reward, info):
    (message,) = messages_of(lambda: play(SilentVector(reward, info)))
    assert "seems to reset in the same step" in message


def test_a_vector_is_asked_for_its_mode_before_its_shared_metadata():
    vector = SyncVectorEnv([Counter], autoreset_mode=AutoresetMode.SAME_STEP)
    vector.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    assert_same(play(vector, 12), play(Counter, 12))


def test_a_vector_whose_wrapper_shifts_rewards_is_healthy():
    vector = gym.make_vec("CartPole-v1", 2, vectorization_mode="vector_entry_point")
    play(gym.wrappers.vector.TransformReward(vector, lambda reward: reward + 1), 100)


class CompiledGame(CompiledCounter):
    def step(self, state, action, key):
        return state + 1, [state + 1], 1.0, False, action == 0


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(
    ("env", "agent"),
    [
        (Game, PPO),
        (Game, bx.DQN(network=SMALL, warmup_steps=1000, rollout_steps=1)),
        (CompiledGame, PPO),
        (lambda: SyncVectorEnv([Game] * 2), PPO),
    ],
)
def test_true_ends_that_come_as_time_limits_are_doubted_and_can_be_made_terminal(env, agent):
    (message,) = messages_of(lambda: train(env, agent, triggers=[bx.Evaluate(200, max_episode_steps=5)]))
    assert "Env(truncation_is_terminal=True)" in message
    plain, terminal = play(env, 20), play(bx.Env(env, truncation_is_terminal=True), 20)
    assert (terminal.terminated == plain.truncated).all() and terminal.terminated.any() and not terminal.truncated.any()


def test_an_actor_doubts_time_limits_unless_they_are_vouched_for():
    def collect(env):
        learner, actor = learner_and_actor(PPO, env)
        assert actor.run(learner.collect_policy, length=200).steps.truncated.any()

    assert len(messages_of(lambda: collect(Game))) == 1
    collect(bx.Env(Game, truncation_is_terminal=False))
    collect(lambda: SyncVectorEnv([partial(Counter, 2), partial(Counter, 3)]))
    collect(partial(RandomEnv, Box(0, 1), Discrete(2), max_episode_steps=4))


def test_a_remote_actor_hands_its_warnings_back():
    make = partial(bx.make_envs, bx.Env(Game, info=("cash",), wrappers=("NormalizeReward",)))
    learner, _ = learner_and_actor(PPO, Game)
    remote = RemoteCollector(make, {}, 0)
    deliveries = [
        remote.collect(SentPolicy.of(learner._engine.collect_policy), None, Collection(length=200)) for _ in range(2)
    ]
    assert [len(delivery.warnings) for delivery in deliveries] == [2, 0]
    assert 'info["cash"]' in remote.close()[0]


def test_a_version_1_configuration_still_bootstraps():
    table = {"env": {"make": "a"}, "evaluate": {"env": {"make": "b"}}}
    table = migrations.migrated(table, "configuration", 1, "file")
    assert table["env"]["truncation_is_terminal"] == table["evaluate"]["env"]["truncation_is_terminal"] == "none"


def normalized():
    return gym.wrappers.TimeLimit(gym.wrappers.NormalizeObservation(Counter()), 9)


@pytest.mark.parametrize(
    ("env", "workers", "setting"),
    [
        (normalized, 0, "normalize_observations"),
        (bx.Env(Counter, wrappers=("NormalizeReward",)), 2, "normalize_rewards"),
        (lambda: SyncVectorEnv([normalized] * 2), 0, "normalize_observations"),
        (lambda: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([Counter] * 2)), 0, "normalize_rewards"),
    ],
)
def test_a_wrapper_with_running_statistics_is_doubted_once(env, workers, setting):
    (message,) = messages_of(lambda: train(env, steps=1, workers=workers, triggers=[bx.Evaluate(1, episodes=1)]))
    assert f"{setting}=True" in message


def test_a_wrapper_with_running_statistics_shows_the_same_inputs_in_every_episode_unless_it_is_asked_for():
    with pytest.warns(bx.BellmaxWarning, match="Bellmax has stopped them"):
        assert_same(play(bx.Env(normalized, wrappers=("NormalizeReward",)), 12), play(Counter, 12))
    clipped = {"make": Counter, "wrappers": ("NormalizeReward", "ClipReward(-10, 10)")}
    with pytest.raises(bx.BellmaxError, match="NormalizeReward normalizes rewards by running statistics"):
        play(bx.Env(**clipped))
    assert len(set(play(bx.Env(**clipped, running_statistics=True)).reward.ravel())) > 3


def test_running_statistics_are_found_in_other_processes_and_frozen_ones_are_healthy():
    def make():
        from environments import Counter

        return gym.wrappers.NormalizeReward(Counter())

    assert len(messages_of(lambda: play(lambda: AsyncVectorEnv([make], context="spawn")))) == 1
    frozen = normalized()
    frozen.env.update_running_mean = False
    play(frozen)


class LateMask(Counter):
    """Forbids the action 0 from its first step on, and says so in the given place."""

    def __init__(self, place, name):
        super().__init__()
        self.place, self.name = place, name
        self.observation_space = Dict(x=Counter.observation_space)

    def reset(self, **options):
        return {"x": super().reset(**options)[0]}, {}

    def step(self, action):
        x, *result, _ = super().step(action)
        if self.place == "method":
            setattr(self, self.name, lambda: [0, 1])
        mask = {self.name: [0, 1]}
        return {"x": x} | (mask if self.place == "observation" else {}), *result, mask if self.place == "info" else {}


class Narrowing(gym.Wrapper):
    def action_masks(self):
        return [0, 1]


@pytest.mark.parametrize(
    ("make", "source"),
    [
        (partial(LateMask, "method", "action_masks"), "action_masks()"),
        (partial(LateMask, "method", "valid_action_mask"), "valid_action_mask()"),
        (partial(LateMask, "observation", "action_mask"), 'observation["action_mask"]'),
        (partial(LateMask, "info", "action_masks"), 'info["action_masks"]'),
        (lambda: Narrowing(Fixed(Discrete(2), [1, 1])), "action_masks()"),
    ],
)
def test_a_mask_that_is_not_in_use_is_named(make, source):
    (message,) = messages_of(lambda: play(make))
    assert message.startswith(f"{source} forbids actions")


def test_masks_that_agree_are_healthy_and_a_method_may_come_with_the_reset():
    class Bound(Counter):
        def reset(self, **options):
            self.action_masks = lambda: [0, 1]
            return super().reset(**options)

    assert (play(Bound).mask == play(lambda: Narrowing(Fixed(Discrete(2), [0, 1]))).mask).all()


def test_a_vector_that_resets_in_the_same_step_is_found_without_rewards():
    (message,) = messages_of(lambda: play(SilentVector(0.0), 40))
    assert "seems to reset in the same step" in message

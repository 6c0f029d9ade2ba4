"""Copies that share state, environments that ignore their seed, and state that outlasts an episode."""

import collections
import dataclasses
import datetime
import enum
import functools
import itertools
import random
import sqlite3
import threading
import warnings
import weakref
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from environments import Counter
from gymnasium.vector import SyncVectorEnv
from helpers import SMALL, assert_same, random_steps
from pettingzoo import ParallelEnv

import bellmax as bx

PPO = bx.PPO(network=SMALL, rollout_steps=16, epochs=1)


def messages_of(work, *arguments, **options):
    with warnings.catch_warnings(record=True, action="always", category=bx.BellmaxWarning) as caught:
        work(*arguments, **options)
    return [str(warning.message) for warning in caught if warning.category is bx.BellmaxWarning]


def train(env, steps=96, num_envs=2, **options):
    return bx.train(PPO, env, steps=steps, num_envs=num_envs, progress=False, **options)


@functools.cache
def policy():
    return bx.Learner(PPO, bx.make_envs(Counter).spec).policy


def evaluate(env, **options):
    return bx.evaluate(policy(), env, **{"episodes": 4, **options})


class Till(Counter):
    """Pays 1 on each of ten steps, which it counts in its drawer. The observation does not show the count."""

    def __init__(self, drawer):
        self.drawer = drawer

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.drawer = (options or {}).get("drawer", self.drawer)
        self.drawer[0] = 0
        return np.float32([0]), {}

    def step(self, action):
        self.drawer[0] += 1
        return np.float32([0]), 1.0, self.drawer[0] >= 10, False, {}


@dataclasses.dataclass
class Drawer:
    cash: int = 0
    other: object = None

    def __getitem__(self, _):
        return self.cash

    def __setitem__(self, _, cash):
        self.cash = cash


class Database:
    def __init__(self):
        self.connection = sqlite3.connect(":memory:")

    def __getitem__(self, _):
        return self.connection.execute("pragma user_version").fetchone()[0]

    def __setitem__(self, _, cash):
        self.connection.execute(f"pragma user_version = {cash}")


@pytest.mark.parametrize(
    "options",
    [
        {"args": {"drawer": {}}},
        {"args": {"drawer": [0, threading.Lock()]}},
        {"args": {"drawer": np.zeros(1)}},
        {"args": {"drawer": collections.Counter()}},
        {"args": {"drawer": Drawer(other=np.zeros(2**20))}},
        {"args": {"drawer": None}, "reset_options": {"drawer": {"lock": threading.Lock()}}},
    ],
)
def test_each_copy_has_its_own_arguments(options):
    assert evaluate(bx.Env(Till, **options)).returns.tolist() == [10] * 4


@pytest.mark.thorough
def test_training_and_its_evaluation_have_their_own_arguments_also_in_a_worker():
    drawer = {}
    for workers in (0, 1):
        run = train(bx.Env(Till, args={"drawer": drawer}), workers=workers, triggers=[bx.Evaluate(32)])
        assert run.metrics["return"] == run.metrics["eval_return"] == 10 and drawer == {}


def test_large_and_read_only_arrays_stay_shared():
    prices, frozen = np.zeros(2**20), np.zeros(3)
    frozen.flags.writeable = False
    drawer = {"prices": prices, "frozen": frozen, "inner": Drawer(other=prices)}
    with bx.make_envs(bx.Env(Till, args={"drawer": drawer}), num_envs=2) as envs:
        for own in envs.call("drawer"):
            assert own["prices"] is own["inner"].other is prices and own["frozen"] is frozen
            assert own["inner"] is not drawer["inner"]


class Machine(Drawer):
    """A bare simulator, which is never copied."""

    step = reset = print


DRAWER = {}


class ClassTill(Till):
    drawer = {}

    def __init__(self):
        pass


class NumberTill(Counter):
    cash = 0

    def reset(self, **options):
        NumberTill.cash = 0
        return super().reset(**options)

    def step(self, action):
        NumberTill.cash += 1
        return np.float32([0]), 1.0, NumberTill.cash >= 10, False, {}


class GlobalTill(Counter):
    def reset(self, **options):
        DRAWER["cash"] = 0
        return super().reset(**options)

    def step(self, action):
        DRAWER["cash"] += 1
        return np.float32([0]), 1.0, DRAWER["cash"] >= 10, False, {}


def closure():
    drawer = {}
    return lambda: Till(drawer)


SHARING = [
    (closure, "Till.drawer"),
    (lambda: functools.partial(Till, Drawer()), "Till.drawer.cash"),
    (lambda: ClassTill, "ClassTill.drawer"),
    (lambda: NumberTill, "NumberTill.cash"),
    (lambda: GlobalTill, "DRAWER"),
    (lambda: bx.Env(Till, args={"drawer": np.zeros(2**20)}), "Till.drawer"),
    (lambda: bx.Env(Till, args={"drawer": Drawer(other=threading.Lock())}), "Till.drawer.cash"),
    (lambda: bx.Env(Till, args={"drawer": Machine()}), "Machine.cash"),
]


@pytest.mark.parametrize(("make", "name"), SHARING)
@pytest.mark.parametrize("work", [train, evaluate])
def test_state_that_cannot_be_copied_is_named(make, name, work):
    (message,) = messages_of(work, make())
    assert f"share {name}," in message


def test_a_shared_connection_is_named():
    (message,) = messages_of(evaluate, bx.Env(Till, args={"drawer": Database()}))
    assert "share Till.drawer.connection," in message


def test_sharing_is_found_in_a_worker_and_early_in_a_run():
    def stop(run):
        raise InterruptedError

    with pytest.warns(bx.BellmaxWarning, match="share ClassTill.drawer"), pytest.raises(InterruptedError):
        train(ClassTill, steps=10_000, workers=1, triggers=[bx.Every(64, stop)])


@pytest.mark.parametrize(("make", "name"), SHARING[:5:2])
def test_a_lone_copy_may_keep_its_state_anywhere_until_it_is_evaluated_beside_training(make, name):
    assert train(make(), num_envs=1).metrics["return"] == 10
    (message,) = messages_of(train, make(), num_envs=1, triggers=[bx.Evaluate(32, episodes=1)])
    assert f"share {name}," in message


class TillGame(ParallelEnv):
    metadata, possible_agents = {}, ["a", "b"]

    def __init__(self, drawer):
        self.till = Till(drawer)

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        return [dict.fromkeys(self.agents, part) for part in self.till.reset(seed=seed)]

    def step(self, actions):
        result = self.till.step(0)
        self.agents = [] if result[2] else self.agents
        return [dict.fromkeys(actions, part) for part in result]


def test_the_copies_of_a_game_do_not_disturb_each_other_in_silence():
    assert evaluate(bx.Env(TillGame, args={"drawer": {}})).returns.tolist() == [10] * 4
    drawer = {}
    (message,) = messages_of(evaluate, lambda: TillGame(drawer))
    assert "share Till.drawer" in message


class Noisy(Counter):
    """Adds what `draw` gives to its first observation, or to each reward."""

    def __init__(self, draw, in_reset, passes_seed=True):
        super().__init__()
        self.draw, self.in_reset, self.passes_seed = draw, in_reset, passes_seed
        self.own, self.legacy = np.random.default_rng(), np.random.RandomState()

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed if self.passes_seed else None)
        return observation + (self.draw(self) if self.in_reset else 0), info

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + (0 if self.in_reset else self.draw(self)), *rest


UNSEEDED = [
    {"draw": lambda env: np.random.random()},
    {"draw": lambda env: random.random()},
    {"draw": lambda env: env.own.random()},
    {"draw": lambda env: env.legacy.rand()},
    {"draw": lambda env: np.random.default_rng().random()},
    {"draw": lambda env: env.np_random.random(), "passes_seed": False},
]


@pytest.mark.parametrize("args", UNSEEDED)
@pytest.mark.parametrize("in_reset", [True, False])
def test_an_environment_that_ignores_its_seed_is_named_once(args, in_reset):
    make = functools.partial(Noisy, in_reset=in_reset, **args)
    for work in (
        lambda: train(make, triggers=[bx.Evaluate(32)]),
        lambda: train(make, num_envs=1),
        lambda: evaluate(make, episodes=1),
        lambda: evaluate(make()),
        lambda: evaluate(SyncVectorEnv([make] * 2)),
    ):
        (message,) = messages_of(work)
        assert "other results for the same seed" in message


class Calendar(Counter):
    """Counts days across episodes. Where it shows them, its observation is the day."""

    def __init__(self, shows=False):
        super().__init__()
        self.shows, self.day, self.hours = shows, 0, 0
        self.books = Drawer(other=collections.deque(maxlen=3))
        self.wear = np.zeros(2, np.float32)

    def reset(self, **options):
        self.day += 1
        self.books.cash += 2
        self.books.other.append(self.day)
        return super().reset(**options)[0] + self.day * self.shows, {}

    def step(self, action):
        self.hours += 1
        self.wear[action] += 0.1
        return super().step(action)


def test_evaluations_that_drift_from_day_to_day_are_named():
    (message,) = messages_of(train, bx.Env(Calendar, args={"shows": True}), triggers=[bx.Evaluate(32)])
    assert "keeps state between episodes" in message


class Seeded(Counter):
    """Has generators of its own, which it seeds."""

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.own, self.legacy = np.random.default_rng(seed), random.Random(seed)
        return super().reset()[0] + self.own.random(), {}

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.legacy.random(), *rest


@pytest.mark.parametrize("num_envs", [1, 2])
@pytest.mark.parametrize("make", [Counter, Seeded, functools.partial(Calendar, shows=True)])
def test_a_healthy_environment_takes_no_extra_step(make, num_envs):
    log, counts = [], collections.Counter()

    class Watched(gym.Wrapper):
        def step(self, action):
            log.append(action)
            counts["steps"] += 1
            return super().step(action)

    run = train(lambda: Watched(make()), num_envs=num_envs)
    assert len(log) == run.steps + run.evaluation_steps
    log.clear()
    assert evaluate(lambda: Watched(make()), num_envs=num_envs).lengths.sum() == len(log)


def test_a_batch_that_the_caller_holds_is_not_reset_without_a_cause():
    with bx.make_envs(Seeded) as envs:
        evaluate(envs)
        assert envs.call("count") == [4]


def test_a_replay_that_finds_nothing_changes_no_bit():
    latest = {}

    class Chatty(gym.Wrapper):
        def step(self, action):
            latest["line"] = random.random()
            return super().step(action)

    for make in (Seeded, functools.partial(Calendar, shows=True)):
        assert_same(train(bx.Env(make, wrappers=(Chatty,))).policy, train(make).policy)


def test_a_curriculum_through_a_class_attribute_is_healthy():
    class Graded(Counter):
        level = 9

        def reset(self, **options):
            return super().reset(**options)[0] + self.level, {}

    def easier(run):
        Graded.level -= 1

    train(Graded, triggers=[bx.Every(32, easier)])
    assert Graded.level < 9


@pytest.mark.mostly_thorough
@pytest.mark.every_case
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shows", [False, True])
def test_a_resumed_run_goes_on_with_its_day(shows, workers):
    def state_after(folder, *parts):
        found = []

        def look(run):
            found.append(repr([run.envs.call(name) for name in ("day", "hours", "books", "wear")]))

        for steps in parts:
            env = bx.Env(Calendar, args={"shows": shows})
            train(env, steps, workers=workers, run_dir=folder, resume=True, triggers=[bx.Every(1, look)])
        return found[-1]

    assert state_after("parts", 100, 200) == state_after("whole", 200)


class Dated(Counter):
    def __init__(self):
        super().__init__()
        self.today, self.numbers = datetime.date(2020, 1, 1), itertools.count()

    def reset(self, **options):
        self.today += datetime.timedelta(1)
        self.started, self.pid = datetime.datetime.now(), random.Random().random()
        next(self.numbers)
        return super().reset(**options)


class Tally(gym.Wrapper):
    days = 0

    def reset(self, **options):
        self.days += 1
        return super().reset(**options)


Level = enum.Enum("Level", "EASY HARD")


class Backlog(Counter):
    """Its index makes sense only beside its list of objects."""

    def __init__(self):
        super().__init__()
        self.orders, self.served = [], 0

    def step(self, action):
        self.orders.append(Drawer())
        self.served += 1 + self.orders[self.served].cash
        return super().step(action)


class Promoted(Counter):
    def __init__(self):
        super().__init__()
        self.level, self.days = Level.EASY, 0

    def reset(self, **options):
        self.days += 1
        if self.days == 4:
            self.level, self.since = Level.HARD, 0
        return super().reset(**options)


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (Dated, "Dated.today, Dated.numbers from"),
        (lambda: Tally(Counter()), "Tally.days from"),
        (Backlog, "Backlog.orders"),
        (Promoted, "Promoted.level from"),
    ],
)
def test_state_that_is_not_restored_is_named(make, names):
    envs, fresh = bx.make_envs(make, num_envs=2), bx.make_envs(make, num_envs=2)
    random_steps(envs, 22)
    (message,) = messages_of(fresh.restore, envs.snapshot())
    assert f"keeps {names}" in message
    assert_same(fresh.step([0, 0]), envs.step([0, 0]))


def test_a_generator_of_the_environments_own_is_restored():
    envs, fresh = bx.make_envs(Seeded), bx.make_envs(Seeded)
    random_steps(envs, 22)
    fresh.restore(envs.snapshot())
    assert_same(*([each.step([0]) for _ in range(9)] for each in (fresh, envs)))


def test_an_attribute_that_a_later_episode_made_is_restored():
    class Late(Calendar):
        def reset(self, **options):
            if self.day == 3:
                self.since, self.note = self.hours, None
            return super().reset(**options)

    envs, fresh = bx.make_envs(Late), bx.make_envs(Late)
    random_steps(envs, 22)
    fresh.restore(envs.snapshot())
    assert fresh.call("since") == envs.call("since") == [8] and fresh.call("note") == [None]


def test_arrays_that_share_memory_still_do_after_a_resume():
    class Worn(Calendar):
        def __init__(self):
            super().__init__()
            self.first, self.by_name = self.wear[:1], {"wear": self.wear}

    envs, fresh = bx.make_envs(Worn), bx.make_envs(Worn)
    random_steps(envs, 22)
    fresh.restore(envs.snapshot())
    for each in (envs, fresh):
        each.step([0])
    assert_same(*([each.call(name) for name in ("wear", "first", "by_name")] for each in (envs, fresh)))


def test_the_history_of_an_episode_takes_no_room_in_a_files_header():
    class Recording(Counter):
        def reset(self, **options):
            self.length, self.history = 1_000, []
            return super().reset(**options)

        def step(self, action):
            self.history.append(np.zeros(2))
            return super().step(action)

    train(Recording, steps=600, run_dir="run")
    (checkpoint,) = Path("run/checkpoints").iterdir()
    assert int.from_bytes(checkpoint.read_bytes()[:8], "little") < 30_000


def test_a_replay_uses_up_none_of_an_environments_data():
    class Days(Counter):
        def __init__(self):
            super().__init__()
            self.days = list(range(99))

        def reset(self, **options):
            self.days.pop()
            random.random()
            return super().reset(**options)

    with bx.make_envs(Days, num_envs=2) as envs:
        train(envs)
        first, second = envs.call("days")
    assert first == second


def test_a_resume_leaves_the_programs_own_log_alone():
    log = []

    class Logged(Counter):
        def __init__(self):
            super().__init__()
            self.log = log

        def step(self, action):
            self.log.append(self.count)
            return super().step(action)

    envs, fresh = bx.make_envs(Logged), bx.make_envs(Logged)
    random_steps(envs, 22)
    snapshot = envs.snapshot()
    log.clear()
    fresh.restore(snapshot)
    assert log == [0, 1]


class Nameless(type):
    """Like the types of Box2D's SWIG objects."""

    @property
    def __module__(cls):
        raise AttributeError("__module__")


class Remote:
    __slots__ = ()

    def __getattr__(self, name):
        raise ConnectionError(name)


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("make", [Nameless("Body", (), {}), Remote, lambda: weakref.proxy(Counter())])
def test_an_attribute_that_cannot_be_looked_at_does_no_harm(make):
    class Holder(Counter):
        def __init__(self):
            super().__init__()
            self.alone, self.among_others = make(), [make(), 1]

    train(Holder, run_dir="run")
    assert train(Holder, steps=200, run_dir="run", resume=True).steps >= 200
    assert evaluate(Holder).returns.shape == (4,)

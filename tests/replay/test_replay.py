import numpy as np
import pytest
from environments import Counter
from gymnasium.spaces import Box, Dict, Discrete
from helpers import SMALL, assert_same, learner_and_actor, saved, small
from hypothesis import given, settings
from hypothesis import strategies as st

import bellmax as bx
from bellmax.data.specs import EnvSpec
from bellmax.envs import RandomEnv
from bellmax.replay import tree
from bellmax.replay.ring import Ring
from bellmax.replay.store import ReplayStore

SPEC = EnvSpec.of(Box(0, 2**20, (2,), np.int32), Box(0, 2**20, (), np.int32))


def tagged(streams, position, length, period=10**6):
    """Rows that show their stream and number. Each action is the number of the row that it is taken in."""
    rollout, numbers = SPEC.blank_rollout(length, len(streams)), position + np.arange(length + 1)[:, None]
    rollout.steps.observation[..., 0], rollout.steps.observation[..., 1] = streams, numbers
    rollout.steps.first[:], rollout.steps.truncated[:] = numbers % period == 0, numbers % period == period - 1
    rollout.action[:], rollout.steps.reward[:] = numbers[:-1], numbers
    rollout.stream, rollout.position = np.array(streams), np.full(len(streams), position)
    return rollout


def weights(buffer):
    """The weight of each window by the stream and number of its first row."""
    tags, leaves = (
        np.asarray(buffer._store._state.rows.observation),
        np.asarray(buffer._store._state.weights[0]).ravel(),
    )
    return {tuple(tags[slot].tolist()): leaves[slot] for slot in np.flatnonzero(leaves)}


def starts(drawn):
    return [tuple(tag) for tag in drawn.rollout.steps.observation[0].tolist()]


def keys_by_row(buffer):
    drawn = buffer.sample(500)
    return {number: key for (_, number), key in zip(starts(drawn), drawn.keys.tolist(), strict=True)}


class NaiveReplay:
    def __init__(self, capacity, length, context, period):
        self.capacity, self.length, self.context, self.period = capacity, length, context, period
        self.rows, self.priorities, self.largest = [], {}, 1.0

    def add(self, streams, position, length, continues):
        self.rows += [(stream, position + t) for t in range(continues, length + 1) for stream in streams]
        self.rows = self.rows[-self.capacity :]
        whole = [(s, n) for s, n in self.rows if all((s, n + t) in self.rows for t in range(self.length + 1))]
        real = [(s, n) for s, n in whole if (n + self.context + 1) % self.period]
        self.priorities = {row: self.priorities.get(row, self.largest) for row in real}

    def update(self, row, priority):
        if row in self.priorities:
            self.priorities[row], self.largest = priority, max(self.largest, priority)


OPERATION = st.tuples(
    st.sampled_from(["add", "add", "gap", "sample", "update"]), st.integers(0, 1), st.sampled_from([1, 4, 21])
)


@pytest.mark.parametrize(("capacity", "length", "context"), [(20, 1, 0), (37, 5, 2)])
@given(operations=st.lists(OPERATION, min_size=10, max_size=40), near_wrap=st.booleans())
@settings(max_examples=25)
def test_replay_matches_a_naive_list(capacity, length, context, operations, near_wrap):
    replay = bx.Replay(capacity=capacity, prioritized=True, exponent=1)
    buffer = bx.ReplayBuffer(SPEC, replay=replay)
    buffer._store = ReplayStore(Ring(replay, capacity, length + 1, context), SPEC)
    buffer._store._state = buffer._store._state._replace(written=np.uint32(2**32 - 30 if near_wrap else 0))
    naive, actors, positions, held = NaiveReplay(capacity, length, context, 6), [[1], [2, 3]], [None, None], []
    for operation, actor, size in operations:
        if operation in ("add", "gap"):
            continues = positions[actor] is not None and operation == "add"
            position = (positions[actor] or 0) + (0 if continues else 3)
            buffer.add(tagged(actors[actor], position, size, period=6))
            naive.add(actors[actor], position, size, continues)
            positions[actor] = position + size
        elif operation == "sample" and naive.priorities:
            held.append(drawn := buffer.sample(8, correction=1.0))
            tags, steps = np.asarray(drawn.rollout.steps.observation), drawn.rollout.steps
            assert (tags[..., 0] == tags[0, :, 0]).all() and (np.diff(tags[..., 1], axis=0) == 1).all()
            assert (drawn.rollout.action == tags[:-1, :, 1]).all() and (steps.reward == tags[..., 1]).all()
            assert (steps.first == (tags[..., 1] % 6 == 0)).all() and (steps.truncated == (tags[..., 1] % 6 == 5)).all()
            chances = np.array([naive.priorities[row] for row in starts(drawn)])
            np.testing.assert_allclose(drawn.weights, chances.min() / chances, rtol=1e-5)
        elif operation == "update" and held:
            drawn = held.pop(0)
            priorities = [size + number / 8 for _, number in starts(drawn)]
            buffer.update_priorities(drawn.keys, priorities)
            for row, priority in zip(starts(drawn), priorities, strict=True):
                naive.update(row, priority)
        assert weights(buffer) == pytest.approx(naive.priorities)
        assert tree.total(buffer._store._state.weights) == pytest.approx(sum(naive.priorities.values()), rel=1e-5)


def test_a_late_update_is_dropped():
    buffer = bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=4, prioritized=True))
    buffer.add(tagged([0], 0, 1))
    keys = buffer.sample(1).keys
    buffer.add(tagged([0], 1, 4))
    buffer.update_priorities(keys, [100])
    assert weights(buffer) == {(0, 2): 1, (0, 3): 1, (0, 4): 1}


def test_wild_priorities_never_reach_an_unwritten_slot():
    buffer, rng = (
        bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=5000, prioritized=True, exponent=1)),
        np.random.default_rng(0),
    )
    buffer.add(tagged([7], 0, 2500))
    for _ in range(1000):
        drawn = buffer.sample(32)
        assert (drawn.rollout.steps.observation[..., 0] == 7).all() and np.isfinite(drawn.weights).all()
        buffer.update_priorities(drawn.keys, 10.0 ** rng.choice([-6, 0, 6], 32))
    assert tree.total(buffer._store._state.weights) == pytest.approx(
        sum(map(float, weights(buffer).values())), rel=1e-5
    )


def test_a_new_item_gets_the_largest_priority():
    buffer = bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=10, prioritized=True, exponent=0.6))
    buffer.add(tagged([0], 0, 1))
    buffer.update_priorities(buffer.sample(1).keys, [4])
    buffer.add(tagged([0], 1, 1))
    assert weights(buffer)[0, 1] == pytest.approx(2.297, abs=1e-3)


@pytest.mark.parametrize("capacity", [5, 1000])
def test_draws_follow_the_priorities(capacity):
    buffer = bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=capacity, prioritized=True, exponent=1))
    buffer.add(tagged([0], 0, 4))
    keys = keys_by_row(buffer)
    buffer.update_priorities([keys[number] for number in range(4)], [1, 2, 3, 4])
    drawn = np.bincount(buffer.sample(40_000).rollout.steps.observation[0, :, 1])
    np.testing.assert_allclose(drawn / 40_000, [0.1, 0.2, 0.3, 0.4], atol=0.01)


def test_uniform_draws_are_uniform():
    buffer = bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=301))
    buffer.add(tagged([0], 0, 400))
    drawn = buffer.sample(150_000)
    counts = np.bincount(drawn.rollout.steps.observation[0, :, 1])
    assert not counts[:100].any() and np.std(counts[100:]) < 1.15 * np.sqrt(500) and (drawn.weights == 1).all()


def test_a_sequence_mixes_its_largest_and_mean_error():
    errors, valid = np.float32([[1], [-3], [100]]), np.array([[True], [True], [False]])
    assert Ring(bx.Replay(), 9, 4, 0).priorities(errors, valid)[0] == pytest.approx(0.9 * 3 + 0.1 * 2)


def test_two_actors_with_one_seed_are_never_joined():
    learner, first = learner_and_actor(bx.DQN(network=SMALL), lambda: Counter(900), 1, replay=bx.Replay(capacity=50))
    second = bx.Actor(bx.make_envs(lambda: Counter(900), num_envs=1))
    second.run(learner.collect_policy, length=5)
    for _ in range(12):
        for actor in (first, second):
            learner.learn(actor.run(learner.collect_policy, length=5))
    windows = learner._engine.source.store.draw(300).rollout
    assert (np.diff(windows.steps.observation[..., 0], axis=0) == 1)[windows.valid].all()
    assert windows.valid.mean() > 0.8 and len(learner._engine.source.store._tails) == 2


def test_pixels_and_stacked_frames_take_one_byte_each():
    observed = Dict(pixels=Box(0, 255, (20, 20, 3), np.uint8), level=Discrete(5))
    agent, replay = bx.DQN(network=small(frames=4)), bx.Replay(capacity=1000)
    learner, _ = learner_and_actor(agent, lambda: RandomEnv(observed, Discrete(2)), replay=replay)
    assert 1200 <= learner._engine.source.store.nbytes / 1000 < 1200 + 21


def test_a_capacity_beyond_memory_is_refused_with_its_size():
    spec = EnvSpec.of(Box(0, 255, (1000, 1000), np.uint8), Discrete(2))
    with pytest.raises(bx.BellmaxError, match=r"needs 93,13\d.\d GiB.*rows fit"):
        bx.ReplayBuffer(spec, replay=bx.Replay(capacity=10**8))


def test_the_default_capacity_shrinks_to_its_budget(monkeypatch):
    monkeypatch.setattr("bellmax.replay.ring.DEFAULT_BYTES", 2**20)
    assert 0.99 * 2**20 < bx.ReplayBuffer(SPEC, replay=bx.Replay()).nbytes <= 2**20


def test_a_checkpoint_holds_the_written_rows_and_no_others():
    written, restored = (bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=9)) for _ in range(2))
    for position in range(20):
        written.add(tagged([1], position, 1))
        bx.save_checkpoint("saved", replay=written)
        bx.restore_checkpoint("saved", replay=restored)
        assert_same(saved(written, "ring/"), saved(restored, "ring/"))
        assert len(saved(written)["ring/rows.action"]) <= position + 3


def test_misuse_is_named():
    buffer, rollout = bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=9, prioritized=True)), tagged([0], 0, 2)
    with pytest.raises(bx.BellmaxError, match="no window"):
        buffer.sample(1)
    with pytest.raises(bx.BellmaxError, match="finite"):
        buffer.update_priorities([0], [np.nan])
    with pytest.raises(bx.BellmaxError, match="must be 10 at the very least"):
        buffer.add(tagged(range(5), 0, 2))
    bx.save_checkpoint("saved", replay=buffer)
    with pytest.raises(bx.BellmaxError, match="length was 1 and is now 3"):
        bx.restore_checkpoint(
            "saved", replay=bx.ReplayBuffer(SPEC, replay=bx.Replay(capacity=9, prioritized=True), length=3)
        )
    rollout.steps.observation = rollout.steps.observation[..., :1]
    with pytest.raises(bx.BellmaxError, match=r"observation must have shape \(3, 1, 2\)"):
        buffer.add(rollout)
    assert not any(leaf.any() for leaf in saved(buffer, "ring/rows.").values())


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("num_envs", "rate"), [(1, 0.1), (7, 1 / 3), (7, 2)])
def test_updates_keep_pace_with_real_steps(num_envs, rate):
    agent = bx.DQN(network=SMALL, warmup_steps=50, updates_per_step=rate, batch_size=4)
    learner, actor = learner_and_actor(agent, Counter, num_envs, replay=bx.Replay(capacity=100))
    updates = 0
    for _ in range(40):
        updates += learner.learn(actor.run(learner.collect_policy, length=3))["updates"]
        assert updates == int(max(learner.steps - 50, 0) * rate + 1e-9)


@pytest.mark.thorough
def test_priorities_help_with_one_rare_reward():
    """Schaul et al.'s blind cliffwalk: one paying episode among many, and the same number of updates."""
    spec, depth = EnvSpec.of(Discrete(7), Discrete(2)), 6
    rollout = spec.blank_rollout(depth, 600)
    rollout.steps.first[1:], rollout.steps.observation[:] = False, np.arange(depth + 1)[:, None]
    rollout.action[:], rollout.steps.terminated[-1] = 0, True
    rollout.action[-1, 0], rollout.steps.reward[-1, 0] = 1, 1

    def error(prioritized, seed):
        agent = bx.DQN(
            network=bx.Network(hidden=()),
            n_step=1,
            warmup_steps=0,
            batch_size=16,
            dueling=False,
            learning_rate=0.01,
            target_period=20,
            normalize_rewards=False,
        )
        learner = bx.Learner(agent, spec, replay=bx.Replay(capacity=5000, prioritized=prioritized), seed=seed)
        learner.learn(rollout)
        model = learner.policy._engine.function.model
        values = model.values(model.trunk.encoder(np.arange(depth), (depth,)), None).scores[:, 0].max(-1)
        return np.abs(values - 0.99 ** np.arange(depth)[::-1]).mean()

    with_priorities, without = ([error(prioritized, seed) for seed in range(3)] for prioritized in (True, False))
    assert max(with_priorities) < min(without) / 2

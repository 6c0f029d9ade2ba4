"""What can be tested of scaling out without Ray, and the rest behind a fence."""

import asyncio
import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from environments import Counter, Masked
from helpers import SMALL, assert_same, learner_and_actor, saved, small

import bellmax as bx
from bellmax.data import experience
from bellmax.distributed.hosting import SentPolicy
from bellmax.distributed.table import ServerSettings, ServerTable
from bellmax.learning.learner import ServedReplay
from bellmax.learning.setup import final_agent
from bellmax.learning.sources import Server


@pytest.mark.thorough
@pytest.mark.parametrize("chosen", ["budget", "not budget"])  # The first case is short enough for each change.
def test_everything_that_starts_ray(tmp_path, chosen):
    if not shutil.which("unshare") or subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode:
        pytest.skip("There are no network namespaces here.")
    from loopback import FENCE

    command = [*FENCE, sys.executable, "-m", "pytest", "-q", "-x", "-k", chosen, Path(__file__).with_name("on_ray.py")]
    variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTEST", "RAY"))}
    done = subprocess.run(
        command, env=variables | {"HOME": str(tmp_path)}, capture_output=True, text=True, timeout=1500
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


def table_and_actor(env=Counter, collector=None, **changes):
    learner, actor = learner_and_actor(collector or bx.PPO(network=SMALL), env)
    terms = {
        "name": "t",
        "spec": learner.policy.spec,
        "agent": None,
        "replay": bx.Replay(capacity=200),
        "length": 1,
    }
    terms |= {"queue": None, "min_size": 0, "samples_per_insert": 0, "slack": 0}
    terms = ServerSettings(**terms | {"checkpoint": None, "checkpoint_seconds": 60} | changes)
    return ServerTable(terms), lambda: actor.run(learner.collect_policy, length=5)


def test_a_limiter_that_cannot_proceed_says_what_it_waits_for():
    async def scenario():
        table, collect = table_and_actor(min_size=10, samples_per_insert=2, slack=4)
        await table.add(collect(), 0)
        with pytest.raises(TimeoutError, match="waits for writers: it has 8 transitions, and min_size is 10"):
            await table.sample(1, None, 0.01)
        await table.add(collect(), 0)
        with pytest.raises(TimeoutError, match="waits for samplers: 0 windows were sampled for 6 transitions"):
            await table.add(collect(), 0.01)
        await table.sample(21, None, 0)
        with pytest.raises(bx.BellmaxError, match=r"waits for writers: 21 windows.*samples_per_insert is 2"):
            await table.sample(1, None, 0.01)
        assert (await table.statistics()).items() >= {"size": 16, "inserted": 16, "sampled": 21}.items()

    asyncio.run(scenario())


@pytest.mark.parametrize(("count", "slack"), [(1, 0), (7, 3), (64, 0)])
def test_writers_and_samplers_hold_the_ratio_and_never_both_wait(count, slack):
    table, collect = table_and_actor(samples_per_insert=1.5, slack=slack)
    leads = []

    async def write():
        while True:
            await table.add(collect(), None)

    async def scenario():
        writers = [asyncio.create_task(write()) for _ in range(2)]
        while table.inserted < 150:
            await table.sample(count, None, 5)
            leads.append(table.inserted - table.sampled / 1.5)
        for writer in writers:
            writer.cancel()

    asyncio.run(scenario())
    assert -slack - count <= min(leads) and max(leads) <= slack + 10


def test_a_table_that_falls_idle_still_saves():
    async def scenario():
        table, collect = table_and_actor(checkpoint="table", checkpoint_seconds=0.01)
        await table.add(collect(), 0)
        await asyncio.sleep(0.02)
        assert ServerTable(table.settings).inserted == 8

    asyncio.run(scenario())


@pytest.mark.parametrize("checkpoint", ["table", None])
def test_keys_from_before_a_restart_name_no_new_rows(checkpoint):
    async def scenario():
        table, collect = table_and_actor(replay=bx.Replay(capacity=200, prioritized=True), checkpoint=checkpoint)
        await table.add(collect(), 0)
        if checkpoint:
            await table.save()
        await table.add(collect(), 0)
        (_, keys, _), _ = await table.sample(300, None, 0)
        table = ServerTable(table.settings)
        for _ in range(2):
            await table.add(collect(), 0)
        await table.update_priorities(keys, np.full(300, 50, np.float32))
        (_, keys, weights), _ = await table.sample(300, 1.0, 0)
        assert (weights == 1).all() and table.store._state.max_priority == 1
        await table.update_priorities(keys[:1], np.float32([50]))
        assert table.store._state.max_priority == 50

    asyncio.run(scenario())


def test_a_queue_gives_each_rollout_once_in_order_also_after_a_restart():
    async def scenario():
        options = {"replay": None, "queue": 2, "checkpoint": "queue"}
        table, collect = table_and_actor(Masked, bx.PPO(network=small("lstm", frames=2)), **options)
        rollouts = [collect() for _ in range(3)]
        for rollout in rollouts[:2]:
            await table.add(rollout, 0)
        with pytest.raises(TimeoutError, match="the queue is full"):
            await table.add(rollouts[2], 0.01)
        await table.save()
        table = ServerTable(table.settings)
        waiting = asyncio.create_task(table.add(rollouts[2], 5))
        for rollout in rollouts:
            assert_same(await table.take(5), rollout)
        await waiting
        with pytest.raises(TimeoutError, match="the queue is empty"):
            await table.take(0.01)

    asyncio.run(scenario())


@pytest.mark.parametrize("mode", [{}, {"replay": None, "queue": 2}])
def test_a_rollout_of_the_wrong_spec_is_refused_by_field(mode):
    table, collect = table_and_actor(Masked, **mode)
    rollout = collect()
    rollout.steps.observation["x"] = rollout.steps.observation["x"][..., :1]
    with pytest.raises(bx.BellmaxError, match=r'observation\["x"\] must have shape'):
        asyncio.run(table.add(rollout, 0))
    assert table.inserted == 0


@pytest.mark.thorough
def test_a_learner_on_a_table_has_the_steps_and_statistics_of_one_that_saw_the_rollouts():
    agent = final_agent(
        bx.C51(network=small("gru"), sequence_length=2, burn_in=1, n_step=1, normalize_observations=True)
    )
    table, collect = table_and_actor("CartPole-v1", agent, agent=agent)

    class Direct(ServedReplay):
        def _server(self):
            def draw(count, correction):
                return asyncio.run(table.sample(count, correction, 0))

            return Server("t", table.settings.setup(), draw, None)

    served = bx.Learner(agent, table.settings.spec, replay=Direct())
    local = bx.Learner(agent, table.settings.spec, replay=table.settings.replay)
    for _ in range(3):
        local.learn(rollout := collect())
        asyncio.run(table.add(rollout, 0))
    assert served.update(2)["updates"] == 2 and served.steps == local.steps > 0
    moments = (list(saved(each, "state/statistics.returns.").values()) for each in (served, local))
    np.testing.assert_allclose(*([value.ravel()[0] for value in each] for each in moments), rtol=1e-6)
    np.testing.assert_allclose(
        *(saved(each)["state/statistics.observation.0.mean"] for each in (served, local)), rtol=1e-5
    )


def test_rollouts_side_by_side_keep_their_columns():
    learner, actor = learner_and_actor(bx.PPO(network=small("lstm", frames=2)), Masked)
    short, long = (actor.run(learner.collect_policy, length=length) for length in (3, 4))
    both = experience.side_by_side([short, long])
    assert_same(
        (both.steps[:, 2:], both.history["x"][2:], both.position[2:]), (long.steps, long.history["x"], long.position)
    )
    assert_same(both.steps[:4, :2], short.steps)
    assert not both.valid[3, :2].any()


def test_your_own_network_travels_and_each_actor_can_explore_at_its_own_rate():
    spread = dataclasses.replace(bx.Actors(2, epsilons="ape-x"), count=8)  # as on resuming with more actors
    assert list(map(spread.epsilon_of, range(8))) == pytest.approx([0.4**power for power in range(1, 9)])
    network = bx.Network(torso=lambda spec, key: eqx.nn.MLP(spec.size, 4, 4, 1, key=key))
    learner, actor = learner_and_actor(bx.DQN(network=network), Counter)
    weights = SentPolicy.of(learner._engine.collect_policy)
    assert weights.policy().structure is weights.policy(0.0).structure  # or each version would compile
    greedy = actor.run(bx.Policy(weights.policy(0.0)), length=40)
    assert (greedy.action.ravel() == learner.policy.act_batch(greedy.steps.observation[:-1].reshape(-1, 1))[0]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env": Counter()}, "Each actor makes environments of its own"),
        ({"actors": bx.Actors(2, epsilons=(0.1, 0.2))}, "on-policy agent must act on its own policy"),
        ({"actors": bx.Actors(2, address="ray://head:10001")}, "must be a running cluster's HOST:PORT"),
    ],
)
def test_a_fault_in_the_settings_shows_before_ray_starts(options, message, monkeypatch):
    monkeypatch.setattr("ray.init", None)
    with pytest.raises(bx.BellmaxError, match=message):
        bx.train(bx.PPO(network=SMALL), **{"env": Counter, "actors": 2, "steps": 1, **options})


def test_a_reader_that_dies_while_it_waits_loses_no_rollout():
    """As on Ray, the server's side of a call goes on when its caller is gone."""
    loop = asyncio.new_event_loop()
    table, collect = table_and_actor(replay=None, queue=2)

    class Reader(bx.ReplayClient):
        def _open(self, stack, address):
            pass

        def _call(self, method, *arguments):
            call = loop.create_task(getattr(table, method)(*arguments))
            loop.run_until_complete(asyncio.wait([call], timeout=0.05))
            if not call.done():
                raise KeyboardInterrupt
            return call.result()

    with pytest.raises(KeyboardInterrupt):
        Reader("t").take()
    loop.run_until_complete(table.add(rollout := collect(), 0))
    assert_same(Reader("t").take(), rollout)
    loop.close()

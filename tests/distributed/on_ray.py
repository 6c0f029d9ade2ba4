"""Tests that start Ray. test_ray.py runs them in a network that has nothing but loopback."""

import importlib
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path

import loopback
import numpy as np
import psutil
import pytest
import stored
from environments import CompiledCounter, Counter, Cue, Mishap, Scripted
from helpers import SMALL, assert_same, learner_and_actor, read_rows, small
from limited import limited, steady, wear_and_pay
from parlour import TakingTurns
from plants import Integrator, Tank, by_hand
from sparse import Field, Stairs
from tabletop import roles
from test_docs import ROOT, python_of
from workshop import workshop

import bellmax as bx
from bellmax.distributed.cluster import connection

assert loopback.is_fenced()
PPO = bx.PPO(network=SMALL, rollout_steps=16, epochs=2, learning_rate=1e-3)


def train(agent=PPO, env="CartPole-v1", **options):
    return bx.train(agent, env, **{"steps": 600, "num_envs": 2, "actors": 2, "progress": False, **options})


def descendants():
    return [child for child in psutil.Process().children(recursive=True) if child.status() != psutil.STATUS_ZOMBIE]


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_three_programs_on_a_local_ray_which_is_private_and_leaves_nothing():
    def start(*words):
        command = [sys.executable, ROOT / "examples/three_programs.py", *words]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    programs = [start("server")]
    try:
        address = programs[0].stdout.readline().strip()
        programs += [start("collector", address), start("learner", address, "1500")]
        assert 1500 <= int(programs[2].stdout.read().split()[0]) < 3500  # The limiter holds the collector back.
        listening = {each.laddr.ip for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN}
        assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
        ray_processes = psutil.Process(programs[0].pid).children(recursive=True)
        (raylet,) = (each for each in ray_processes if each.name() == "raylet")
        assert raylet.environ()["RAY_AUTH_MODE"] == "token"
    finally:
        for program in programs:
            program.kill()
            program.wait()
    wait_until(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in ray_processes))


class TestOnTwoNodes:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls, tmp_path_factory):
        # No node has this folder on its path, so the module reaches them only by being sent.
        folder = tmp_path_factory.mktemp("code")
        (folder / "my_simulator.py").write_text("import gymnasium\ndef make(): return gymnasium.make('CartPole-v1')")
        sys.path.append(str(folder))
        importlib.import_module("my_simulator")
        with loopback.two_nodes() as cluster, connection.to(cluster.address):
            (folder / "my_simulator.py").unlink()
            yield cluster
        wait_until(lambda: not descendants())

    def test_on_policy_actors_keep_in_step_and_resume_to_the_same_bits(self):
        options = {"env": "my_simulator:make", "checkpoint_every": 200}
        whole = train(**options, run_dir="run")
        max(Path("run/checkpoints").iterdir()).unlink()
        assert_same(train(**options, run_dir="run", resume=True).policy, whole.policy)
        assert whole.metrics["policy_lag"] == 0 and whole.metrics["actor/1/steps_per_second"] > 0

    def test_a_curriculum_reaches_actors_and_outlives_a_resume_with_more_of_them(self):
        hook = bx.Every(100, lambda run: (run.envs.set_attr("length", 2), run.stop()))
        train(env=Counter, actors=1, run_dir="run", triggers=[hook])
        seen = []
        hook = bx.Every(100, lambda run: seen.append(run.envs.call("length")))
        assert train(env=Counter, run_dir="run", resume=True, triggers=[hook]).metrics["length"] == 2
        assert seen[0] == [2] * 4

    def test_ray_address_is_joined_once_the_versions_agree(self, cluster, monkeypatch):
        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        script = """
from unittest import mock
import pytest, ray, bellmax
from bellmax.distributed.cluster import connection

refusal = pytest.raises(bellmax.BellmaxError, match=f"(?s)same versions.*{ray.__version__}.*1.2.3")
with refusal, mock.patch("ray.__version__", "1.2.3"), connection.to(None):
    pass
with connection.to(None):
    print(connection.address, connection.is_local)
"""
        assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{cluster.address} False\n"

    def test_an_exception_in_an_actor_comes_with_its_traceback(self):
        with pytest.raises(bx.BellmaxError, match=r"(?s)Actor 0: Environment 0, step 2.*Traceback.*in <lambda>"):
            train(env=lambda: Scripted(lambda *_: 1 / 0), actors=1)

    def test_a_replay_server_comes_back_from_its_checkpoint(self):
        with bx.make_envs(Counter, num_envs=3) as envs:
            rollout = bx.Actor(envs).run(bx.Learner(PPO, envs.spec).collect_policy, length=10)
        options = {"replay": bx.Replay(capacity=100, prioritized=True), "checkpoint": "table", "timeout": 30}
        with bx.ReplayServer("counts", envs.spec, min_size=10, **options) as server:
            with bx.ReplayClient("counts", timeout=0.1) as client, pytest.raises(TimeoutError, match="min_size is 10"):
                client.sample(1)
            with pytest.raises(bx.BellmaxError, match="runs already"):
                bx.ReplayServer("counts", envs.spec)
            server.add(rollout)
            windows, keys, _ = server.sample(500)
            server.update_priorities(keys, 1e6 * (windows.steps.observation[0, :, 0] == 2))
            server.save()
            server.add(rollout)
            (process,) = (each for each in descendants() if "ray::WaitingHost" in " ".join(each.cmdline()))
            process.kill()
            assert server.statistics()["inserted"] == 24
            assert (server.sample(100).rollout.steps.observation[:, :, 0] == [[2], [3]]).all()
        with pytest.raises(bx.BellmaxError, match="no ReplayServer named 'counts'"):
            bx.ReplayClient("counts", timeout=0.1)

    def test_the_manual(self):
        Path("page.py").write_text(python_of(ROOT / "docs/scaling.md"))
        assert runpy.run_path("page.py", run_name="__main__")["bx"] is bx

    def test_the_scaling_benchmark_runs(self, monkeypatch):
        scaling = importlib.import_module("scaling")
        monkeypatch.setattr(scaling, "PAGE", Path(shutil.copy(scaling.PAGE, "page.md")))
        monkeypatch.setattr(scaling, "_seconds", lambda work: (work(), 0.001)[1])
        scaling.costs()
        assert "| 31 | 31 | 31 |" in scaling.PAGE.read_text()  # a millisecond for 32 steps

    def test_recurrent_dqn_learns_through_a_killed_actor_and_a_lost_node(self, cluster):
        agent = bx.DQN(network=small("gru"), batch_size=64, sequence_length=4, burn_in=0, warmup_steps=200, n_step=1)
        marker, lost = Path("died").absolute(), []
        marker.touch()

        def lose_the_node(run):
            """First, while an actor is sure to be on it. The one that takes its place then dies."""
            if not lost and run.steps > 2000 and all(f"actor/{i}/steps_per_second" in run.metrics for i in (0, 1)):
                marker.unlink()
                lost.extend(cluster.worker_nodes)
                cluster.remove_node(lost[0], allow_graceful=False)

        def stop_after_both_deaths(run):
            """Two warnings do not prove both, because a lost node alone can cost its actor two restarts."""
            if lost and marker.exists() and len(caught) >= 2 and run.steps > 5000:
                run.stop()

        def make():
            return Mishap(Cue(), at=200, marker=marker)

        with pytest.warns(bx.BellmaxWarning, match="Actor . or its node died") as caught:
            options = {
                "actors": bx.Actors(2, epsilons=(0.5, 0.1)),
                "replay": bx.Replay(capacity=9000, prioritized=True),
            }
            triggers = [bx.Every(100, lose_the_node), bx.Every(100, stop_after_both_deaths)]
            run = train(agent, make, steps=10**6, triggers=triggers, run_dir="run", log_every=200, **options)
        assert run.steps < 10**6 and run.metrics["updates"] == (run.steps - 200) // 4
        assert bx.evaluate(run.policy, Cue, episodes=40).returns.mean() == 1
        rows = read_rows(Path("run"))
        assert {row["length"] for row in rows if "length" in row} == {3}
        assert max(row["policy_lag"] for row in rows) > 0

        # In every window, time moves on by one step or an episode starts.
        steps = run._loop.learner.source.store.draw(20_000, correction=0).rollout.steps
        clock = np.round(np.asarray(steps.observation[..., 1]) * 3)
        assert (np.where(steps.first[1:], 0, clock[:-1] + 1) == clock[1:]).all()


@pytest.mark.parametrize("folder", sorted(stored.FORMATS.glob("*/on-ray/*")), ids=stored.label)
def test_stored_runs_with_actors_still_act_and_resume(folder):
    stored.check_run(folder, folder.parents[1])


def test_a_run_on_actors_overruns_its_budget_by_at_most_one_step_of_all_environments():
    agents = [bx.PPO(network=SMALL, epochs=1), bx.DQN(network=SMALL, warmup_steps=50), bx.REINFORCE(network=SMALL)]
    with connection.to(None):
        for agent in agents:
            assert 301 <= train(agent, steps=301).steps < 301 + 4


def test_a_run_on_actors_ends_with_a_verdict_within_its_budget():
    with connection.to(None):
        run = train(env=Tank, steps=600, baseline=Integrator())
    expected = by_hand(Integrator(), Tank(), run.comparison.seeds)
    np.testing.assert_allclose(run.comparison.returns["baseline"], expected, rtol=1e-5)
    assert "loses to the baseline" in run.findings[0] and run.evaluation_steps <= run.steps / 2


def test_actors_keep_to_a_limit_and_start_from_a_rule():
    agent = bx.PPO(network=SMALL, rollout_steps=64, epochs=4, learning_rate=3e-3)
    with connection.to(None):
        for options in ({}, {"start_from": steady}, {"start_from": steady, "max_correction": 0.4}):
            run = train(agent, limited(), steps=30_000, **options)
            wear, pay = wear_and_pay(run.policy)
            assert run.meets_limits and wear <= 0.255 and pay > 0.5
        sac = bx.SAC(network=SMALL, updates_per_step=0.5)
        assert wear_and_pay(train(sac, limited(), steps=6_000, start_from=steady).policy)[1] > 0.4


def test_actors_explore_for_a_rare_reward():
    with connection.to(None):
        for agent, env, steps in ((bx.PPO(rollout_steps=128), Field, 40_000), (bx.DQN(epsilon=0.05), Stairs, 15_000)):
            run = train(agent, env, steps=steps, verdict=False, run_dir=env.__name__)
            assert any("novelty_bonus" in row for row in read_rows(env.__name__))
            assert bx.evaluate(run.policy, env, episodes=5).returns.mean() > 0.9


def test_whole_episodes_workers_compiled_environments_and_a_queue_work_on_ray():
    with connection.to(None):
        episodic = bx.REINFORCE(network=SMALL, episodes=4)
        run = train(episodic, Counter, steps=192, workers=1)
        assert run.metrics["episodes"] == 4 * run.metrics["updates"] and run.steps == 4 * run.metrics["episodes"]
        assert_same(run.policy, train(episodic, Counter, steps=192).policy)
        assert train(env=CompiledCounter, steps=200).metrics["length"] == 4

        learner, actor = learner_and_actor(PPO, Counter)
        with bx.ReplayServer("line", learner.policy.spec, queue=2) as queue:
            sent = [actor.run(learner.collect_policy, length=length) for length in (3, 5)]
            for rollout in sent:
                queue.add(rollout)
            assert_same([queue.take(), queue.take()], sent)


def test_choices_among_things_work_on_ray():
    network = small(set_width=8)
    with connection.to(None):
        for agent in (bx.PPO(network=network, rollout_steps=16), bx.DQN(network=network, warmup_steps=50)):
            run = train(agent, workshop(), steps=200)  # The environment asserts that all is legal.
            assert run.metrics["updates"] > 0 and run.metrics["length"] == 3


def test_games_work_on_ray_and_resume_with_their_pools():
    game, options = bx.Env(TakingTurns, opponent="pool"), {"resume": True, "steps": 500}
    whole = train(env=game, run_dir="whole", **options)
    train(env=game, run_dir="parts", triggers=[bx.Every(200, lambda run: run.stop())], **options)
    assert_same(whole.policy, train(env=game, run_dir="parts", **options).policy)
    run = train(bx.DQN(network=SMALL, warmup_steps=100), bx.Env(TakingTurns, opponent=whole.policy))
    assert run.metrics["updates"] > 0 and "wins/north" in run.metrics


def test_actors_tell_seats_apart_and_get_the_runs_own_copy_of_an_opponent():
    agent = bx.PPO(network=SMALL, rollout_steps=32, learning_rate=3e-3)
    train(agent, roles, steps=6_000).policy.save("team.policy")
    game, options = bx.Env(roles, seats=["right"], opponent="team.policy"), {"run_dir": "run", "resume": True}
    train(agent, game, steps=500, **options)
    Path("team.policy").unlink()
    assert train(agent, game, steps=4_000, **options).metrics["return"] > 0.9


def test_the_page_on_trackers(monkeypatch):
    for name, value in {"MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_ERROR_REPORTING": "false", "HOME": "."}.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", python_of(ROOT / "docs/tracking.md")], check=True)
    (sent,) = Path("wandb").glob("offline-run-*/*.wandb")
    assert b"value_loss" in sent.read_bytes()

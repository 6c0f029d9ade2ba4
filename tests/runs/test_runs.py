"""Run folders, triggers, checkpoints and resuming."""

import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import jax
import numpy as np
import pytest
from environments import Counter
from helpers import SMALL, assert_same, learner_and_actor, read_rows, saved, small
from tensorboardX.proto.event_pb2 import Event

import bellmax as bx
from bellmax.cli import main
from bellmax.envs import CartPole
from bellmax.storage import checkpoints

PPO = bx.PPO(network=SMALL, rollout_steps=16, epochs=2)
CONSTANT = bx.PPO(network=SMALL, rollout_steps=16, epochs=2, learning_rate=1e-3)
REPLAY = bx.Replay(capacity=300, prioritized=True)


def train(agent=PPO, env="CartPole-v1", **options):
    return bx.train(agent, env, **{"steps": 600, "num_envs": 2, "progress": False, **options})


def end_of_a_round():
    """Any other budget cuts its last round short, so that a longer run would have learned from another one."""
    return train(CONSTANT, triggers=[bx.Every(300, lambda run: run.stop())]).steps


def timeless(folder):
    return [{k: v for k, v in row.items() if k not in ("time", "steps_per_second")} for row in read_rows(Path(folder))]


def events_in(path):
    data = path.read_bytes()
    while data:
        size = int.from_bytes(data[:8], "little")
        yield Event.FromString(data[12 : 12 + size])
        data = data[16 + size :]


class Crash(BaseException):
    """Like a kill, it leaves no chance to save."""


def crash(run):
    raise Crash


def test_the_seed_alone_decides_the_bits_and_nothing_is_written():
    first = train().policy
    assert_same(first, train(workers=2).policy)
    other = train(seed=2**32).policy
    assert (saved(other)["model.head.output.weight"] != saved(first)["model.head.output.weight"]).all()
    assert not list(Path().iterdir())


@pytest.mark.thorough
def test_how_the_compiled_loop_is_cut_changes_nothing():
    assert_same(
        train(env=CartPole, steps=3000, log_every=1).policy, train(env=CartPole, steps=3000, log_every=10**6).policy
    )


@pytest.mark.mostly_thorough
@pytest.mark.parametrize(("agent", "env"), [(PPO, "Pendulum-v1"), (bx.DQN(network=SMALL, warmup_steps=99), CartPole)])
def test_a_run_compiles_each_program_once(agent, env):
    compiled, halfway = [], []

    def note(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(note)
    triggers = [bx.Evaluate(200, episodes=1), bx.Every(200, lambda run: halfway.append(len(compiled)))]
    train(agent, env, steps=2000, replay=REPLAY if env is CartPole else None, triggers=triggers, run_dir="run")
    jax.monitoring.unregister_event_duration_listener(note)
    assert halfway[0] == halfway[-1] <= 9, compiled
    assert len(compiled) - halfway[-1] <= (4 if env is CartPole else 0)  # The verdict plays in a batch of another size.


def test_a_run_folder():
    seen = []
    triggers = [bx.Evaluate(200, episodes=3), bx.Every(100, lambda run: seen.append(run.steps) or {"mine": 7})]
    run = train(env=bx.Env("CartPole-v1"), run_dir="run", triggers=triggers, checkpoint_every=100, log_every=150)
    assert [steps // 100 for steps in seen] == [1, 2, 3, 4, 5, 6] and seen[-1] == run.steps
    assert_same(bx.load_policy("run"), run.policy)
    assert_same(run.policy, train().policy)
    assert [int(path.stem) for path in sorted(Path("run/checkpoints").iterdir())] == seen[-3:]
    rows = read_rows(Path("run"))
    assert {"return", "length", "policy_loss", "value_loss", "kl", "steps_per_second", "mine"} <= set(rows[-1])
    best = bx.evaluate(bx.load_policy("run/best.policy"), "CartPole-v1", episodes=3).returns.mean()
    assert best == max(row["eval_return"] for row in rows if "eval_return" in row)

    (events,) = Path("run/tensorboard").iterdir()
    logged = []
    for event in events_in(events):
        logged += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "kl"]
    assert logged == [(row["steps"], pytest.approx(row["kl"])) for row in rows]


def test_chosen_info_is_logged_and_a_trigger_can_stop_the_run():
    run = train(env=bx.Env(Counter, info=("count",)), triggers=[bx.Every(100, lambda run: run.stop())])
    assert 100 <= run.steps < 140 and run.metrics["info/count"] == 4


def test_policies_are_snapshots_and_evaluation_changes_nothing():
    learner, actor = learner_and_actor(
        bx.DQN(network=SMALL, warmup_steps=0, normalize_observations=True), "CartPole-v1", replay=REPLAY
    )
    policy = learner.collect_policy
    copy = saved(policy)
    learner.learn(actor.run(policy, length=20))
    bx.evaluate(policy, "CartPole-v1", episodes=2)
    assert_same(policy, copy)


RESUMABLE = {
    "ppo": (
        bx.PPO(network=small("lstm", frames=2), rollout_steps=16, epochs=2, initial_kl_weight=1),
        "Pendulum-v1",
        None,
    ),
    "reinforce": (bx.REINFORCE(network=SMALL, episodes=2), "CartPole-v1", None),
    "dqn, compiled": (
        bx.DQN(network=small("gru"), warmup_steps=100, batch_size=8, sequence_length=4, target_period=7),
        CartPole,
        REPLAY,
    ),
    "sac": (bx.SAC(network=SMALL, warmup_steps=100, batch_size=8, updates_per_step=0.3), "Hopper-v5", REPLAY),
    "ddpg": (bx.DDPG(network=SMALL, warmup_steps=100, batch_size=8, normalize_rewards=True), "Pendulum-v1", REPLAY),
}


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("name", RESUMABLE)
def test_a_crashed_run_resumes_to_the_same_bits_and_rows(name):
    agent, env, replay = RESUMABLE[name]
    options = {"replay": replay, "checkpoint_every": 170, "log_every": 100, "resume": True}
    whole = train(agent, env, run_dir="whole", **options)
    with pytest.raises(Crash):
        train(agent, env, run_dir="cut", triggers=[bx.Every(480, crash)], **options)
    with Path("cut/metrics.jsonl").open("a") as log:
        log.write('{"steps": 5')
    seen = []
    resumed = train(agent, env, run_dir="cut", triggers=[bx.Every(1, lambda run: seen.append(run.steps))], **options)
    assert seen[0] > 340
    assert_same(saved(resumed, "state/"), saved(whole, "state/"))
    assert timeless("cut") == timeless("whole")


def test_a_failing_trigger_costs_no_training():
    train(run_dir="whole")
    with pytest.raises(ZeroDivisionError):
        train(run_dir="cut", triggers=[bx.Every(300, lambda run: 1 / 0)])
    assert 300 <= int(max(Path("cut/checkpoints").iterdir()).stem) < 340
    with pytest.warns(bx.BellmaxWarning, match="goes without them"):
        assert main(["resume", "cut"]) == 0
    assert Path("cut/last.policy").read_bytes() == Path("whole/last.policy").read_bytes()
    assert timeless("cut") == timeless("whole")


def test_a_run_that_saved_nothing_may_resume_with_other_settings():
    with pytest.raises(Crash):
        train(CONSTANT, run_dir="run", triggers=[bx.Every(1, crash)])
    assert_same(train(run_dir="run", resume=True).policy, train().policy)
    with pytest.raises(bx.BellmaxError, match="capacity must be 32"):
        train(bx.DQN(network=SMALL), replay=bx.Replay(capacity=10), num_envs=8, run_dir="small")
    assert not Path("small").exists()


@pytest.mark.thorough
def test_an_agent_of_your_own_resumes_only_from_its_program(capsys):
    class PPO(bx.PPO):
        seed: int = 5

    agent = PPO(**vars(CONSTANT))
    train(agent, run_dir="run", steps=end_of_a_round())
    assert main(["resume", "run"]) == 2 and "The agent was Python code" in capsys.readouterr().err
    resumed, built_in = saved(train(agent, run_dir="run", resume=True).policy), saved(train(CONSTANT).policy)
    assert_same(resumed, {name: each for name, each in built_in.items() if "critic." not in name})  # It keeps none.


@pytest.mark.parametrize("memories", [(None, "gru"), ("gru", None)])
def test_a_rollout_can_come_from_a_network_with_or_without_memory(memories):
    acting, learning = (bx.DQN(network=small(memory), warmup_steps=0, sequence_length=4) for memory in memories)
    expert, actor = learner_and_actor(acting, "CartPole-v1", replay=REPLAY)
    learner, rollout = (
        bx.Learner(learning, expert.policy.spec, replay=REPLAY),
        actor.run(expert.policy, length=20),
    )
    assert learner.learn(rollout)["updates"] == rollout.valid.sum() // 4


def test_a_damaged_checkpoint_falls_back_to_the_one_before():
    whole = train(run_dir="run", checkpoint_every=200)
    rows, newest = timeless("run"), max(Path("run/checkpoints").iterdir())
    data = bytearray(newest.read_bytes())
    data[-100] ^= 1
    newest.write_bytes(data)
    with pytest.warns(bx.BellmaxWarning, match="checksum.*Resuming from"):
        assert_same(train(run_dir="run", resume=True).policy, whole.policy)
    assert timeless("run") == rows and newest.with_suffix(".damaged").exists()
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"")
    with pytest.raises(bx.BellmaxError, match="no whole checkpoint"):
        train(run_dir="run", resume=True)
    assert timeless("run") == rows


def test_a_full_disk_leaves_the_last_good_files():
    run = train(run_dir="run")
    before = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    (checkpoint,) = Path("run/checkpoints").iterdir()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(bx.BellmaxError, match=r"Cannot write .*last\.policy"):
            run.policy.save("run/last.policy")
        with pytest.raises(bx.BellmaxError, match="Cannot write"):
            checkpoints.save(checkpoint, run._loop.parts)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()} == before


def test_a_finished_run_is_kept_and_can_be_extended():
    first = train(CONSTANT, run_dir="run", steps=end_of_a_round())
    with pytest.raises(bx.BellmaxError, match="already holds a run"):
        train(CONSTANT, run_dir="run")
    assert_same(train(CONSTANT, run_dir="run", steps=first.steps, resume=True).policy, first.policy)
    assert_same(train(CONSTANT, run_dir="run", resume=True).policy, train(CONSTANT).policy)


def test_a_changed_configuration_or_spec_is_named():
    train(env=lambda: gym.make("CartPole-v1"), run_dir="run", steps=50)
    changed = bx.PPO(network=SMALL, rollout_steps=16, epochs=2, gamma=0.5)
    with pytest.raises(bx.BellmaxError, match=r"seed was 0 and is now 1; gamma was 0\.99 and is now 0\.5"):
        train(changed, lambda: gym.make("CartPole-v1"), run_dir="run", resume=True, seed=1)
    with pytest.raises(bx.BellmaxError, match=r"observation\.shape was \[4\] and is now \[1\]"):
        train(env=lambda: Counter(), run_dir="run", resume=True)


def test_evaluation_cannot_share_an_actors_batch():
    envs = bx.make_envs("CartPole-v1")
    learner, actor = bx.Learner(PPO, envs.spec), bx.Actor(envs)
    bx.evaluate(learner.policy, envs, episodes=1)
    with pytest.raises(bx.BellmaxError, match="has reset this actor's environments"):
        actor.run(learner.collect_policy, length=1)


def test_two_runs_cannot_write_one_folder():
    with pytest.raises(bx.BellmaxError, match="Another process"):
        train(run_dir="run", triggers=[bx.Every(1, lambda run: train(run_dir="run", resume=True))])


@pytest.mark.thorough
def test_a_new_run_starts_from_saved_weights():
    agent = bx.DQN(network=SMALL, warmup_steps=0, normalize_observations=True)
    trained = train(agent, replay=REPLAY, run_dir="old").policy
    learner, _ = learner_and_actor(agent, "CartPole-v1", replay=REPLAY, seed=5, start_from=bx.load_policy("old"))
    assert_same(learner.policy, trained)
    assert_same(saved(learner, "state/agent.target."), saved(trained, "model."))
    with pytest.raises(bx.BellmaxError, match=r"hidden was \[16\] and is now \[8\]"):
        train(bx.DQN(network=bx.Network(hidden=(8,)), normalize_observations=True), replay=REPLAY, start_from="old")


def test_a_hand_driven_loop_is_saved_and_restored():
    def rounds(learner, actor):
        return [learner.learn(actor.run(learner.collect_policy, length=9)) for _ in range(8)]

    agent = bx.DQN(network=small("lstm"), warmup_steps=50, batch_size=8, sequence_length=4)
    pairs = [learner_and_actor(agent, "CartPole-v1", replay=REPLAY, seed=seed) for seed in (0, 1)]
    rounds(*pairs[0])
    bx.save_checkpoint("saved", learner=pairs[0][0], actor=pairs[0][1])
    bx.restore_checkpoint("saved", learner=pairs[1][0], actor=pairs[1][1])
    assert rounds(*pairs[0]) == rounds(*pairs[1])
    assert_same(*(saved(learner, "replay/ring/") for learner, _ in pairs))
    with pytest.raises(bx.BellmaxError, match="Did you mean 'learner'"):
        bx.restore_checkpoint("saved", lerner=pairs[1][0])


@pytest.mark.mostly_thorough
@pytest.mark.parametrize("env", ["CartPole-v1", CartPole])
def test_a_diverging_loss_stops_the_run_before_it_is_saved(env):
    agent = bx.DQN(
        network=SMALL, optimizer="sgd", learning_rate=1e9, max_grad_norm=None, loss="squared", warmup_steps=200
    )
    with pytest.raises(bx.BellmaxError, match=r"NaN or infinity at step \d+, in value_loss"):
        train(agent, env, replay=REPLAY, run_dir="run", checkpoint_every=50)
    assert all(np.isfinite(leaf).all() for leaf in saved(bx.load_policy("run")).values())


@pytest.mark.parametrize(("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_signal_saves_first(number, ending):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell makes background jobs ignore it.
    with pytest.raises(ending):
        train(run_dir="run", triggers=[bx.Every(200, lambda run: os.kill(os.getpid(), number))])
    assert 200 <= int(max(Path("run/checkpoints").iterdir()).stem) < 240
    assert_same(train(run_dir="run", resume=True).policy, train().policy)


@pytest.mark.thorough
@pytest.mark.long
@pytest.mark.parametrize("scenario", ["ppo-hopper", "recurrent-dqn"])
def test_runs_killed_at_random_moments_end_the_same(scenario):
    script = Path(__file__).parents[2] / "benchmarks/kill_and_resume.py"
    result = subprocess.run([sys.executable, script, scenario, "--kills", "1"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["kills"] == 1

"""Measures actors and the replay server on Ray, and writes the tables of docs/scaling.md. Keep the machine idle."""

import argparse
import pickle
import signal
import statistics
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import gymnasium
import loopback
import psutil
import run as peers
from tables import write_row

import bellmax as bx
from bellmax.distributed.cluster import connection, ray
from bellmax.distributed.hosting import SentPolicy
from bellmax.policies.policy import engine_of

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/scaling.md"
sys.path.append(str(ROOT / "examples"))


def slow_cartpole() -> gymnasium.Env:
    """5 ms of sleep in each step."""
    return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), lambda reward: time.sleep(0.005) or reward)


def steady_rate(agent: Any, actors: int) -> float:
    """Over six seconds that begin once every actor has compiled and delivered."""
    marks: list[tuple[int, float]] = []

    def mark(run: bx.Run) -> None:
        if sum(name.startswith("actor/") for name in run.metrics) == actors:
            marks.append((run.steps, time.perf_counter()))
            if marks[-1][1] - marks[0][1] > 8:
                run.stop()

    options = {"num_envs": 1, "actors": actors, "log_every": 1, "progress": False}
    bx.train(agent, slow_cartpole, steps=10**6, triggers=[bx.Every(1, mark)], **options)
    first = next(each for each in marks if each[1] - marks[0][1] > 2)
    return (marks[-1][0] - first[0]) / (marks[-1][1] - first[1])


def actors() -> None:
    agents = {"PPO": bx.PPO(), "DQN": bx.DQN(warmup_steps=0)}
    with connection.to(None):
        for name, agent in agents.items():
            rates = {count: steady_rate(agent, count) for count in (1, 2, 4, 8)}
            cells = [f"{rate:,.0f}" for rate in rates.values()]
            write_row(PAGE, "actors", name, [*cells, f"**{rates[8] / rates[1] / 8:.0%}**"])


def server() -> None:
    contenders = (peers.OURS._replace(variants=("server",)), peers.TFA._replace(variants=("server",)))
    runs = [[peers.run_once("replay", each, "server", seed, "")["rate"] for each in contenders] for seed in range(3)]
    ours, reverb = map(statistics.median, zip(*runs, strict=True))
    write_row(PAGE, "server", "replay", [f"{ours:,.0f}", f"{reverb:,.0f}", f"**{ours / reverb:.1f}**"])


def costs() -> None:
    """What one learner spends on each transition."""
    cases = {
        "PPO, HalfCheetah": (bx.PPO(), "HalfCheetah-v5", 8, 128),
        "DQN, CartPole": (bx.DQN(warmup_steps=0), "CartPole-v1", 1, 32),
        "SAC, HalfCheetah": (bx.SAC(warmup_steps=0), "HalfCheetah-v5", 1, 32),
    }
    with connection.to(None):
        for name, (agent, env, num_envs, length) in cases.items():
            with bx.make_envs(env, num_envs=num_envs) as envs:
                learner, actor = bx.Learner(agent, envs.spec), bx.Actor(envs)
                policy, steps = learner.collect_policy, num_envs * length
                rollout = actor.run(policy, length=length)
                stored = ray().put(rollout)
                collecting = _seconds(lambda: actor.run(policy, length=length))  # noqa: B023 (called at once)
                moving = _seconds(lambda: (ray().put(_weights(learner.collect_policy)), ray().get(stored)))  # noqa: B023
                learning = _seconds(lambda: learner.learn(rollout))  # noqa: B023
            sizes = (len(pickle.dumps(rollout)) / steps, len(pickle.dumps(_weights(policy))))
            times = [f"{seconds / steps * 1e6:,.0f}" for seconds in (collecting, moving, learning)]
            limit = [f"{steps / (moving + learning):,.0f}", f"{collecting / (moving + learning):.2g}"]
            write_row(PAGE, "costs", name, [*(f"{size:,.0f}" for size in sizes), *times, *limit])


def _weights(policy: bx.Policy) -> SentPolicy:
    return SentPolicy.of(engine_of(policy))


def _seconds(work: Any) -> float:
    work()
    times = []
    for _ in range(9):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def kill_an_actor() -> None:
    """One of this program's own descendants."""
    hosts = [child for child in psutil.Process().children(recursive=True) if "ray::Host" in _title(child)]
    hosts[0].send_signal(signal.SIGKILL)


def _title(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def learning() -> None:
    import prioritized_recurrent_dqn as job

    narrow = bx.Network(hidden=(64, 64))
    tasks = {
        "PPO, CartPole": (bx.PPO(), "CartPole-v1", {"steps": 100_000, "num_envs": 4}),
        "SAC, Pendulum": (bx.SAC(network=narrow), "Pendulum-v1", {"steps": 20_000}),
        "Prioritized recurrent DQN, ten keys": (
            job.agent,
            job.Plant,
            {"steps": 10_000, "num_envs": 7, "replay": job.replay},
        ),
    }
    with loopback.two_nodes() as cluster, connection.to(cluster.address):
        for name, (agent, env, options) in tasks.items():
            scores = []
            for killing in (False, True):
                midway = [bx.Every(options["steps"] * 11 // 20, lambda _: kill_an_actor())] * killing
                with warnings.catch_warnings(record=True) as caught:
                    warnings.simplefilter("always", bx.BellmaxWarning)
                    run = bx.train(agent, env, actors=2, seed=10, triggers=midway, progress=False, **options)
                assert sum("Restart 1" in str(each.message) for each in caught) == killing
                scores.append(f"{bx.evaluate(run.policy, env, episodes=20, seed=1).returns.mean():.3g}")
            write_row(PAGE, "learning", name, [f"{options['steps']:,}", *scores])


PARTS = {part.__name__: part for part in (actors, server, costs, learning)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all")
    chosen = parser.parse_args().parts or list(PARTS)
    loopback.move_inside()
    for part in chosen:
        PARTS[part]()

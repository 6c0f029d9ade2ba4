"""Measures memory, and what ten times the usual size costs, and writes both into docs/performance.md."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import equinox as eqx
import gymnasium
import jax
import numpy as np
import psutil
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from tables import write_row

import bellmax as bx
from bellmax.envs import RandomEnv

sys.path.append(str(Path(__file__).parent / "contenders"))
import ours
from common import rate

HERE = Path(__file__).resolve().parent
PAGE = HERE.parent / "docs/performance.md"
MB = 1e6
RUNS = 50


class Sensors(gymnasium.Env):
    """Two random numbers under each of so many keys."""

    action_space = Discrete(2)

    def __init__(self, count: int) -> None:
        self.observation_space = Dict({f"sensor {index}": Box(0, 1, (2,)) for index in range(count)})

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        return self.step(0)[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        readings = self.np_random.random((len(self.observation_space), 2), np.float32)
        return dict(zip(self.observation_space, readings, strict=True)), 0.0, False, False, {}


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / MB


def steps_a_second(agent: object, env: object, num_envs: int, length: int, replay: object = None) -> float:
    with bx.make_envs(env, num_envs=num_envs) as envs:
        learner, actor = bx.Learner(agent, envs.spec, replay=replay), bx.Actor(envs)
        return rate(lambda: learner.learn(actor.run(learner.collect_policy, length=length)), length * num_envs)["rate"]


def tenfold(name: str, usual: int, measure: Callable[[int], float]) -> None:
    small, large = measure(usual), measure(10 * usual)
    write_row(PAGE, "growth", name, [f"{usual:,}", f"{small:,.0f}", f"{large:,.0f}", f"{small / large:.2f}"])


def growth() -> None:
    tenfold("Environments (ppo-cartpole)", 8, lambda count: steps_a_second(bx.PPO(epochs=4), "CartPole-v1", count, 128))
    tenfold(
        "Workers (envs-cheetah, 20 environments)",
        2,
        lambda count: ours.environments("HalfCheetah-v5", 20, count)["rate"],
    )
    tenfold("Replay capacity (replay)", 1_000_000, lambda capacity: ours.replay_scanned(capacity)["rate"])

    def recurrent(length: int) -> float:
        network = bx.Network(hidden=(64,), memory="lstm")
        agent = bx.PPO(network=network, epochs=4, batch_size=320, sequence_length=length)
        return steps_a_second(agent, "CartPole-v1", 8, 160)

    def wide(size: int) -> float:
        agent = bx.DQN(network=bx.Network(hidden=(64, 64)), warmup_steps=0, updates_per_step=1)
        env = bx.Env(RandomEnv, args={"observation_space": Box(0, 1, (size,)), "action_space": Discrete(2)})
        return steps_a_second(agent, env, 1, 32, bx.Replay(capacity=100_000))

    tenfold("Sequence length (ppo-lstm, batch 320)", 16, recurrent)
    tenfold("Observation size (DQN on a random environment)", 100, wide)
    small, large = (ours.replay_scanned(capacity)["rate"] for capacity in (10_000, 1_000_000))
    write_row(PAGE, "memory", "A replay round at capacity 1M, over one at 10k", [f"{small / large:.2f}", "3"])


def on_a_set(rows: int, links: int) -> float:
    observed = Dict(things=Box(0, 1, (rows, 4)))
    if links:
        observed["links"] = Box(0, rows - 1, (links, 2), np.int32)
    env = bx.Env(
        RandomEnv,
        args={"observation_space": observed, "action_space": Discrete(rows)},
        sets={"things": bx.Set(links="links" if links else None)},
        choices={"action": bx.Choice(among="things")},
    )
    return steps_a_second(bx.PPO(), env, 8, 16)


def sets() -> None:
    tenfold("Rows of a set (PPO on a random environment)", 50, lambda rows: on_a_set(rows, 0))
    tenfold("Links among 50 rows (the same)", 100, lambda links: on_a_set(50, links))


def replay_bytes() -> None:
    with bx.make_envs("CartPole-v1") as envs:
        buffer = bx.ReplayBuffer(envs.spec, replay=bx.Replay(prioritized=True))
    raw = 16 + 4 + 4 + 3  # observation, action, reward and flags
    write_row(
        PAGE,
        "memory",
        "Replay over its raw bytes, for CartPole's 27",
        [f"{buffer.nbytes / buffer.capacity / raw:.2f}", "1.2"],
    )


def long_run() -> None:
    compiled, seen = [], []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: compiled.append("compile" in event))
    watch = bx.Every(20_000, lambda run: seen.append((psutil.Process().memory_info().rss / MB, sum(compiled))))
    agent, replay = bx.DQN(updates_per_step=0.05), bx.Replay(capacity=10_000, prioritized=True)
    bx.train(agent, "CartPole-v1", steps=200_000, num_envs=8, replay=replay, triggers=[watch], progress=False)
    added = f"{seen[-1][0] - seen[0][0]:.1f} MB, {seen[-1][1] - seen[0][1]} compilations"
    write_row(PAGE, "memory", "Added from 20k to 200k steps, with replay full", [added, "none"])


def many_runs() -> None:
    sizes = []
    for seed in range(RUNS):
        agent = bx.PPO(learning_rate=1e-4 * (seed + 1), gamma=0.99 - seed / 1000)
        bx.train(agent, "CartPole-v1", steps=1_000 + seed, seed=seed, progress=False)
        sizes.append(psutil.Process().memory_info().rss / MB)
    added = f"{sizes[-1] - sizes[min(4, RUNS - 1)]:.1f} MB"
    write_row(PAGE, "memory", "Added by fifty calls of `train`, after the fifth", [added, "30 MB"])


def with_keys(count: int) -> None:
    bx.train(bx.PPO(), lambda: Sensors(count), steps=1, progress=False)


def keys() -> None:
    def start(count: int) -> float:
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", f"import growth; growth.with_keys({count})"], cwd=HERE, check=True)
        return time.perf_counter() - began

    few, many = start(10), start(1_000)
    write_row(PAGE, "memory", "A process's first update with 1,000 keys, over one with 10", [f"{many / few:.2f}", "5"])
    tenfold("Keys of the observation (PPO)", 100, lambda count: steps_a_second(bx.PPO(), lambda: Sensors(count), 8, 16))


def own_convolutions() -> None:
    def nature(spec: Any, key: Any) -> eqx.Module:
        keys = jax.random.split(key, 4)
        shapes = [(4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]
        layers = [eqx.nn.Lambda(lambda pixels: pixels / 255)]
        for shape, own in zip(shapes, keys, strict=False):
            layers += [eqx.nn.Conv2d(*shape, key=own), eqx.nn.Lambda(jax.nn.relu)]
        dense = [eqx.nn.Lambda(jax.numpy.ravel), eqx.nn.Linear(3136, 512, key=keys[3]), eqx.nn.Lambda(jax.nn.relu)]
        return eqx.nn.Sequential(layers + dense)

    def speed(**encoders: Any) -> float:
        network = bx.Network(hidden=(), encoders=encoders)
        agent = bx.DQN(network=network, warmup_steps=0, batch_size=32, normalize_observations=False)
        spaces = {"observation_space": Box(0, 255, (4, 84, 84), np.uint8), "action_space": Discrete(6)}
        return steps_a_second(agent, bx.Env(RandomEnv, args=spaces), 1, 32, bx.Replay(capacity=1_000))

    cost = f"{speed() / speed(observation=nature):.2f}"
    write_row(PAGE, "memory", "A step of DQN with your own `Conv` layers, over one with the built-in ones", [cost, "-"])


def masked_choices() -> None:
    spaces = {"observation_space": Box(0, 1, (4,)), "action_space": MultiDiscrete([65536, 65536]), "masked": True}
    agent = bx.PPO(rollout_steps=64, epochs=2, batch_size=128)
    bx.train(agent, bx.Env(RandomEnv, args=spaces), steps=700, num_envs=4, progress=False)
    write_row(
        PAGE,
        "memory",
        "PPO with two masked choices among 65,536; width 64, batch 128",
        [f"{peak():,.0f} MB", "2,000 MB"],
    )


def worker() -> None:
    with bx.make_envs("CartPole-v1", num_envs=8, workers=1):
        size = psutil.Process().children()[0].memory_info().rss / MB
    write_row(PAGE, "memory", "A worker with 8 CartPoles", [f"{size:.0f} MB", "80 MB"])


def saving() -> None:
    spec, rollout = ours.replay_rows(1_000, 0)
    buffer = bx.ReplayBuffer(spec, replay=bx.Replay(capacity=6_000_000))
    for _ in range(buffer.capacity // rollout.valid.size + 1):  # Only written rows are saved.
        buffer.add(rollout)
        rollout.position = rollout.position + len(rollout.valid)
    with tempfile.TemporaryDirectory() as folder:
        before, start = peak(), time.perf_counter()
        bx.save_checkpoint(Path(folder, "replay"), replay=buffer)
        added = f"{peak() - before:.0f} MB, in {time.perf_counter() - start:.1f} s"
    write_row(PAGE, "memory", f"Added by saving a replay of {buffer.nbytes / MB:,.0f} MB", [added, "no second copy"])


PARTS = {
    part.__name__: part
    for part in (
        growth,
        sets,
        keys,
        own_convolutions,
        replay_bytes,
        long_run,
        many_runs,
        masked_choices,
        worker,
        saving,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    if part := parser.parse_args().part:
        PARTS[part]()
    else:
        for name in PARTS:  # Each in a process of its own, for its peak memory.
            subprocess.run([sys.executable, __file__, name], check=True)

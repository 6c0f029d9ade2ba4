"""Bellmax, through `train` and `make_envs` with checks, metrics and a run folder, as a user has it."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from common import (
    DQN_EPSILON_STEPS,
    DQN_TARGET_PERIOD,
    FRAMES,
    PIXEL_CAPACITY,
    REPLAY_ADD,
    REPLAY_CAPACITY,
    REPLAY_FLOATS,
    REPLAY_SAMPLE,
    SOLVED,
    TRAINING,
    Stopwatch,
    Training,
    rate,
    serve,
    since_start,
)

import bellmax as bx


def textbook(agent: str, **changes: Any) -> Any:
    return bx.preset(f"{agent}-textbook", **changes)["agent"]


def agent_for(work: Training) -> "bx.PPO | bx.DQN | bx.SAC":
    network = {"hidden": work.hidden, "memory": "lstm" if work.lstm else None}
    shared = {"learning_rate": work.learning_rate, "batch_size": work.batch_size, "rollout_steps": work.rollout_steps}
    if work.pixels:
        network["frames"] = FRAMES
        shared |= {"normalize_observations": False, "normalize_rewards": False}
    if work.agent == "ppo":
        return textbook("ppo", network=network, epochs=work.epochs, **shared)
    shared |= {"network": network, "warmup_steps": work.warmup_steps, "n_step": 1}
    shared["updates_per_step"] = work.updates_per_step
    if work.agent == "sac":
        return textbook("sac", **shared)
    epsilon = bx.Schedule(start=1, end=0.05, steps=DQN_EPSILON_STEPS)
    return textbook("dqn", double=False, dueling=False, epsilon=epsilon, target_period=DQN_TARGET_PERIOD, **shared)


def training(workload: str, seed: int) -> dict[str, float]:
    work, watch = TRAINING[workload], Stopwatch()
    env = "bellmax.envs:CartPole" if workload == "ppo-compiled" else work.env

    # Often enough that the first mark follows the first update.
    every = work.warmup_steps // 5 + 1 if work.warmup_steps else work.num_envs * work.rollout_steps // 2
    marks = bx.Every(every, lambda run: run.steps > work.warmup_steps and watch.mark(run.steps))
    with tempfile.TemporaryDirectory() as folder:
        options = {"num_envs": work.num_envs, "workers": "auto", "seed": seed, "run_dir": folder}
        if work.pixels and work.agent == "dqn":
            options["replay"] = bx.Replay(capacity=PIXEL_CAPACITY)
        run = bx.train(agent_for(work), env, steps=work.steps, triggers=[marks], **options)
    spent = {name: seconds for name, seconds in run._loop.seconds.items() if name != "start-up"}
    shares = {f"share/{name}": seconds / sum(spent.values()) for name, seconds in spent.items()}
    return watch.result() | shares | {name: run.metrics[name] for name in ("return",) if name in run.metrics}


def solve(env: str, seed: int, stock: bool) -> dict[str, float]:
    """From stock settings, or with those that Stable-Baselines3 gets."""
    if env == "CartPole-v1":
        tuned = {"rollout_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "epochs": 20}
        raw = {"normalize_observations": False, "normalize_rewards": False}
        agent, every = bx.PPO() if stock else textbook("ppo", learning_rate=1e-3, **raw, **tuned), 2048
    else:
        agent, every = bx.SAC() if stock else textbook("sac", warmup_steps=100), 512
    stop = bx.Every(
        every, lambda run: bx.evaluate(run.policy, env, seed=1_000_003).returns.mean() < SOLVED[env] or run.stop()
    )
    run = bx.train(agent, env, steps=100_000, seed=seed, workers="auto", triggers=[stop])
    return {"seconds": since_start(), "steps": run.steps}


def environments(name: str, num_envs: int = 16, workers: int | str = "auto") -> dict[str, float]:
    with bx.make_envs(name, num_envs=num_envs, workers=workers) as envs:
        envs.reset(seed=0)
        rng = np.random.default_rng(0)
        actions = itertools.cycle([envs.spec.layout.random(rng, num_envs) for _ in range(256)])
        return rate(lambda: envs.step(next(actions)), num_envs)


def replay_rows(length: int, position: int) -> tuple[Any, "bx.Rollout"]:
    import gymnasium

    from bellmax.data.specs import EnvSpec

    observed = gymnasium.spaces.Box(0, 1, (REPLAY_FLOATS - 2,))
    spec = EnvSpec.of(observed, gymnasium.spaces.Box(0, 1, ()))
    rollout = spec.blank_rollout(length, REPLAY_ADD)
    rollout.steps.observation[:] = np.random.default_rng(0).random(rollout.steps.observation.shape)
    rollout.steps.first[:] = False
    rollout.stream, rollout.position = np.arange(REPLAY_ADD), np.full(REPLAY_ADD, position)
    return spec, rollout


def replay_by_calls(make: Callable[..., Any]) -> dict[str, float]:
    """A round reads two rows for each item, since an item here is a transition and no observation is kept twice."""
    spec, filling = replay_rows(REPLAY_CAPACITY // REPLAY_ADD, 0)
    replay = make(spec, replay=bx.Replay(capacity=REPLAY_CAPACITY, prioritized=True))
    _, rollout = replay_rows(1, len(filling.valid))
    replay.add(filling)

    def once() -> None:
        replay.add(rollout)
        rollout.position = rollout.position + 1
        windows, keys, _ = replay.sample(REPLAY_SAMPLE)
        replay.update_priorities(keys, np.asarray(windows.steps.observation)[0].mean(-1))

    once()  # A server compiles the last call of the first round during the second.
    return rate(once)


def replay_on_server() -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        return replay_by_calls(lambda spec, replay: stack.enter_context(bx.ReplayServer("items", spec, replay=replay)))


def replay_scanned(capacity: int = REPLAY_CAPACITY) -> dict[str, float]:
    import jax

    from bellmax.compute.keys import next_key, seed_key

    spec, filling = replay_rows(capacity // REPLAY_ADD, 0)
    buffer = bx.ReplayBuffer(spec, replay=bx.Replay(capacity=capacity, prioritized=True))
    buffer.add(filling)
    (_, rollout), ring = replay_rows(1, capacity // REPLAY_ADD), buffer._store.ring

    def one_round(index: int, carry: tuple) -> tuple:
        state, tail, data = carry
        data, key = next_key(data)
        state, tail = ring.add(state, rollout, tail, np.ones(REPLAY_ADD, bool))
        windows, keys, weights = ring.draw(state, REPLAY_SAMPLE, 0.4, key)
        return ring.reprioritize(state, keys, windows.steps.observation.mean(-1).mean(0) * weights), tail, data

    many_rounds = jax.jit(lambda carry: jax.lax.fori_loop(0, 500, one_round, carry), donate_argnums=0)
    carry = (buffer._store._state, next(iter(buffer._store._tails.values()))[1], seed_key(0, "benchmark"))

    def in_one_call() -> None:
        nonlocal carry
        carry = jax.block_until_ready(many_rounds(carry))

    return rate(in_one_call, 500)


def measure(workload: str, variant: str, seed: str) -> dict[str, float]:
    env = {"cartpole": "CartPole-v1", "cheetah": "HalfCheetah-v5", "pendulum": "Pendulum-v1"}.get(
        workload.split("-")[-1]
    )
    if workload.startswith("solve-"):
        return solve(env, int(seed), stock=variant == "stock")
    if workload.startswith("envs-"):
        return environments(env)
    if workload == "replay":
        ways = {
            "scanned": replay_scanned,
            "calls": lambda: replay_by_calls(bx.ReplayBuffer),
            "server": replay_on_server,
        }
        return ways[variant]()
    return training(workload, int(seed))


if __name__ == "__main__":
    serve(measure)

"""rejax, Gymnasium's vector environments, EnvPool, cpprb and RLtools."""

import itertools

import numpy as np
from common import REPLAY_ADD, REPLAY_CAPACITY, REPLAY_FLOATS, REPLAY_SAMPLE, SOLVED, TRAINING, rate, serve, since_start


def rejax_ppo(seed: int) -> dict[str, float]:
    import jax
    import rejax

    work, rounds = TRAINING["ppo-compiled"], 10
    agent = rejax.PPO.create(
        env=work.env,
        num_envs=work.num_envs,
        num_steps=work.rollout_steps,
        num_epochs=work.epochs,
        num_minibatches=work.num_envs * work.rollout_steps // work.batch_size,
        learning_rate=work.learning_rate,
        agent_kwargs={"hidden_layer_sizes": work.hidden, "activation": "tanh"},
    )
    some_rounds = jax.jit(lambda state: jax.lax.fori_loop(0, rounds, lambda _, s: agent.train_iteration(s), state))
    state, times = agent.init_state(jax.random.PRNGKey(seed)), []

    def once() -> None:
        nonlocal state
        state = jax.block_until_ready(some_rounds(state))
        times.append(since_start())

    once()  # The first call changes dtypes in the state, so the second compiles too.
    return rate(once, rounds * work.num_envs * work.rollout_steps, seconds=4) | {"cold": times[0]}


def environments(name: str, variant: str) -> dict[str, float]:
    import gymnasium

    if variant == "envpool":
        import envpool

        envs = envpool.make_gymnasium(name, num_envs=16)
    else:
        envs = gymnasium.make_vec(name, 16, vectorization_mode=variant)
    envs.reset()
    actions = itertools.cycle([np.array([envs.single_action_space.sample() for _ in range(16)]) for _ in range(256)])
    return rate(lambda: envs.step(next(actions)), 16)


def cpprb_rounds() -> dict[str, float]:
    import cpprb

    rng = np.random.default_rng(0)
    buffer = cpprb.PrioritizedReplayBuffer(REPLAY_CAPACITY, {"item": {"shape": REPLAY_FLOATS}}, alpha=0.6)
    buffer.add(item=rng.random((REPLAY_CAPACITY, REPLAY_FLOATS), np.float32))
    items = rng.random((REPLAY_ADD, REPLAY_FLOATS), np.float32)

    def once() -> None:
        buffer.add(item=items)
        drawn = buffer.sample(REPLAY_SAMPLE, beta=0.4)
        buffer.update_priorities(drawn["indexes"], drawn["item"].mean(-1))

    return rate(once)


def rltools_sac(seed: int) -> dict[str, float]:
    """From its own defaults, which have smaller networks and batches than the others'."""
    import gymnasium
    import rltools

    def make() -> gymnasium.Env:
        env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))
        env.reset(seed=seed)
        return env

    def episode(env: gymnasium.Env) -> float:
        observation, total, truncated = env.reset()[0], 0.0, False
        while not truncated:
            observation, reward, _, truncated, _ = env.step(state.action(observation))
            total += reward
        return total

    state, judged = rltools.SAC(make, enable_evaluation=False, STEP_LIMIT=100_000).State(seed), make()
    judged.reset(seed=1_000_003)
    steps = 1
    while not state.step() and (steps % 512 or np.mean([episode(judged) for _ in range(10)]) < SOLVED["Pendulum-v1"]):
        steps += 1
    return {"seconds": since_start(), "steps": steps}


def measure(workload: str, variant: str, seed: str) -> dict[str, float]:
    if workload.startswith("envs-"):
        return environments("HalfCheetah-v5" if "cheetah" in workload else "CartPole-v1", variant)
    if variant == "rltools":
        return rltools_sac(int(seed))
    return rejax_ppo(int(seed)) if variant == "rejax" else cpprb_rounds()


if __name__ == "__main__":
    serve(measure)

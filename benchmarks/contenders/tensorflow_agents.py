"""TF-Agents and Reverb. A Reverb server binds every interface, so this runs only where loopback is all there is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import (
    DQN_TARGET_PERIOD,
    REPLAY_ADD,
    REPLAY_CAPACITY,
    REPLAY_FLOATS,
    REPLAY_SAMPLE,
    TRAINING,
    Stopwatch,
    Training,
    rate,
    serve,
)


def training(work: Training) -> dict[str, float]:
    import tensorflow as tf
    from tf_agents.agents import DqnAgent, PPOClipAgent
    from tf_agents.environments import BatchedPyEnvironment, suite_gym
    from tf_agents.networks import actor_distribution_network, q_network, value_network
    from tf_agents.replay_buffers import TFUniformReplayBuffer
    from tf_agents.specs import tensor_spec
    from tf_agents.trajectories import trajectory
    from tf_agents.utils import common

    envs = BatchedPyEnvironment([suite_gym.load(work.env) for _ in range(work.num_envs)], multithreading=False)
    steps, actions = tensor_spec.from_spec(envs.time_step_spec()), tensor_spec.from_spec(envs.action_spec())
    optimizer, layers = tf.keras.optimizers.legacy.Adam(work.learning_rate), {"fc_layer_params": work.hidden}
    if work.agent == "ppo":
        layers |= {"activation_fn": tf.tanh}
        actor = actor_distribution_network.ActorDistributionNetwork(steps.observation, actions, **layers)
        critic = value_network.ValueNetwork(steps.observation, **layers)
        options = {
            "num_epochs": work.epochs,
            "use_gae": True,
            "importance_ratio_clipping": 0.2,
            "gradient_clipping": 0.5,
        }
        agent = PPOClipAgent(steps, actions, optimizer, actor, critic, **options)
    else:
        network = q_network.QNetwork(steps.observation, actions, **layers)
        agent = DqnAgent(steps, actions, network, optimizer, target_update_period=DQN_TARGET_PERIOD, gamma=0.99)
    agent.initialize()
    buffer = TFUniformReplayBuffer(agent.collect_data_spec, work.num_envs, max_length=work.steps)

    @common.function
    def remember(rows: object) -> None:
        buffer.add_batch(tf.nest.map_structure(lambda x: x[:, 0], rows))

    @common.function
    def learn(rows: object) -> None:
        if work.agent == "dqn":
            remember(rows)
            agent.train(buffer.get_next(work.batch_size, num_steps=2)[0])
            return
        per_batch = work.batch_size // work.rollout_steps  # A batch is the whole rollout of some environments.
        for start in range(0, work.num_envs, per_batch):
            agent.train(tf.nest.map_structure(lambda x, start=start: x[start : start + per_batch], rows))

    watch, step, act = Stopwatch(), envs.reset(), common.function(agent.collect_policy.action)
    for done in range(0, work.steps // 2, work.num_envs * work.rollout_steps):
        rows = []
        for _ in range(work.rollout_steps):
            decision = tf.nest.map_structure(lambda x: x.numpy(), act(step))
            before, step = step, envs.step(decision.action)
            rows.append(trajectory.from_transition(before, decision, step))
        batch = tf.nest.map_structure(lambda *x: np.stack(x, 1), *rows)
        if done < work.warmup_steps:
            remember(batch)
        else:
            learn(batch)
            watch.mark(done)
    return watch.result()


def reverb_server() -> object:
    sys.path.append(str(Path(__file__).parents[1]))
    from loopback import is_fenced

    if not is_fenced():
        raise SystemExit("Reverb runs only in a network namespace that has nothing but loopback.")
    import reverb

    selectors, limiter = reverb.selectors, reverb.rate_limiters.MinSize(1)
    table = reverb.Table("items", selectors.Prioritized(0.6), selectors.Fifo(), REPLAY_CAPACITY, limiter)
    return reverb.Server([table])


def reverb_rounds(port: int) -> dict[str, float]:
    import reverb

    client, item = reverb.Client(f"127.0.0.1:{port}"), np.ones(REPLAY_FLOATS, np.float32)

    def once() -> None:
        for _ in range(REPLAY_ADD):
            writer.append({"item": item})
            writer.create_item("items", 1.0, {"item": writer.history["item"][-1]})
        writer.flush()
        drawn = client.sample("items", REPLAY_SAMPLE, emit_timesteps=False)
        client.mutate_priorities("items", {int(sample.info.key): float(sample.data[0].mean()) for sample in drawn})

    with client.trajectory_writer(1) as writer:
        return rate(once)


def measure(workload: str, variant: str, seed: str) -> dict[str, float]:
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    if workload == "reverb-client":
        return reverb_rounds(int(variant))
    if workload != "replay":
        return training(TRAINING[workload])
    server = reverb_server()
    try:
        if variant != "server":
            return reverb_rounds(server.port)
        output = subprocess.check_output([sys.executable, __file__, "reverb-client", str(server.port), seed])
        return json.loads(output.splitlines()[-1])
    finally:
        server.stop()


serve(measure)

"""Calls whose runs are stored half finished, and policies and checkpoints that are stored alone.

All use the public interface only, since each release must take up what every earlier one stored from them.
"""

import equinox as eqx
import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import optax
from courier import courier
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from munchausen import MunchausenDQN
from workshop import Shows, workshop

import bellmax as bx
from bellmax.cli import main
from bellmax.envs import RandomEnv

AMOUNTS = Box(-2, 3, (2,))
LIGHT = Dict(
    floats=Box(-np.inf, np.inf, (2,), np.float64),
    wide=Box(-1, 1, (65,)),
    counts=Box(np.array([0, -3]), np.array([9, 40]), dtype=np.int32),
    huge=Box(-(10**6), 10**6, (1,), np.int64),
    nested=Tuple([Discrete(3, start=1), MultiDiscrete([2, 4]), MultiBinary(2)]),
)
HEAVY = {
    "embedding": Discrete(513),
    "channels-last": Box(0, 1, (5, 6, 2), bool),
    "channels-first": Box(0, 1, (2, 6, 5)),
    "large-image": Box(0, 255, (36, 36), np.uint8),
}


def light():
    return RandomEnv(LIGHT, AMOUNTS, max_episode_steps=6)


def mixed():
    action = Dict(tool=Discrete(3), force=Box(-1, 1, ()), far=Box(1e9, 3e9, ()))
    return RandomEnv(Dict(x=Box(-1, 1, (2,)), level=Discrete(3)), action, masked=True, max_episode_steps=6)


def wide():
    return RandomEnv(Dict({f"sensor {number}": Box(-1, 1, ()) for number in range(40)}), AMOUNTS, max_episode_steps=6)


def stops():
    return Shows(Sequence(Box(0, 9, (1,)), stack=True), AMOUNTS, np.float32([[1], [7], [4]]))


def vector():
    return gym.make_vec("Pendulum-v1", 2, max_episode_steps=10)


class Leaky(eqx.Module):
    mix: eqx.nn.Linear

    def __init__(self, spec, key):
        self.mix = eqx.nn.Linear(spec.shape[0], 2, key=key)

    def initial_carry(self):
        return {"trace": jnp.ones(2)}

    def __call__(self, features, carry):
        trace = 0.5 * carry["trace"] + jnp.tanh(self.mix(features))
        return trace, {"trace": trace}


class Lookalike(eqx.Module):
    """Its fields are named like Bellmax's own, and it has dropout and an array that is no weight."""

    order: jnp.ndarray
    head: dict
    dropout: eqx.nn.Dropout

    def __init__(self, spec, key):
        self.order = jnp.arange(spec.shape[0])[::-1]
        self.head = {"torso": {"layers": [eqx.nn.Linear(spec.shape[0], 3, key=key)]}}
        self.dropout = eqx.nn.Dropout()

    def __call__(self, x, key=None):
        return self.dropout(self.head["torso"]["layers"][0](x[self.order]), key=key)


def last_layer(spec, outputs, key):
    return eqx.nn.Linear(spec.shape[0], outputs, key=key)


OWN = bx.Network(encoders={"x": Lookalike}, memory=Leaky, torso=Lookalike, head=last_layer)
TINY = bx.Network(hidden=(3,))
# Any narrower, and things get equal scores, among which each processor's rounding would choose.
THINGS = bx.Network(hidden=(3,), memory="gru", memory_size=2, set_width=6, set_rounds=1)
OFF = {"batch_size": 4, "warmup_steps": 8, "rollout_steps": 8}
ON = {"batch_size": 4, "rollout_steps": 8, "epochs": 2}


def call(agent, env=None, **options):
    options = {"steps": 48, "checkpoint_every": 20, "num_envs": 1, "log_every": 12} | options
    if hasattr(agent, "warmup_steps") and "dataset" not in options:
        options.setdefault("replay", bx.Replay(capacity=40))
    return lambda folder: bx.train(agent, env, run_dir=folder, resume=True, progress=False, **options)


def command(line):
    def run(folder):
        assert main([*line.split(), "--run-dir", str(folder), "--resume", "--workers", "0"]) == 0

    return run


def stock(folder):
    bx.train(bx.PPO(), "Pendulum-v1", steps=2000, checkpoint_every=1000, run_dir=folder, resume=True)


def preset(folder):
    arguments = bx.preset("ppo-2017", env="Pendulum-v1", network={"hidden": [3]}, rollout_steps=4, steps=96)
    bx.train(**arguments, checkpoint_every=30, run_dir=folder, resume=True)


def on_the_log(agent, steps):
    def run(folder):
        log = bx.Log("experience/log.csv", action="offer", reward="spent", propensity="chance")
        call(agent, dataset=log, steps=steps, num_envs=None)(folder)

    return run


def longer_pole(run):
    run.envs.set_attr("length", 0.5 + run.steps / 100)


CALLS = {
    "stock": stock,
    "preset": preset,
    "preset-command": command(
        "train dqn CartPole-v1 --steps 96 --checkpoint-every 30 --network.hidden 3 --warmup-steps 8 "
        "--replay.capacity 70 --evaluate.every 20 --evaluate.episodes 1"
    ),
    "encoders": call(bx.REINFORCE(network=TINY, episodes=2, baseline=False), "interrupted:light"),
    "frames": call(bx.PPO(network=bx.Network(hidden=(3,), frames=3, layer_norm=True), **ON), "interrupted:mixed"),
    "adamw": call(bx.SAC(network=TINY, optimizer="adamw", normalize_rewards=True, **OFF), "interrupted:mixed"),
    "rmsprop": call(bx.TD3(network=TINY, optimizer="rmsprop", normalize_observations=True, **OFF), "Pendulum-v1"),
    "sgd": call(bx.PPO(network=TINY, optimizer="sgd", squash=True, **ON), "Pendulum-v1"),
    "compiled": call(bx.PPO(network=TINY, **ON), "bellmax.envs:Pendulum", num_envs=2),
    "host": call(bx.C51(network=TINY, atoms=3, **OFF), "environments:Masked", replay=bx.Replay(capacity=40, host=True)),
    "thompson": call(bx.LinearThompson(), bx.Env("environments:Counter", info=("count",))),
    "bc": call(bx.BC(network=TINY, batch_size=4), dataset="experience/dataset", steps=100),
    "own-optimizer": call(bx.SAC(network=TINY, optimizer=optax.adam, **OFF), "Pendulum-v1"),
    "own-modules": call(bx.PPO(network=OWN, sequence_length=2, **ON), mixed),
    "own-agent": call(
        MunchausenDQN(network=bx.Network(hidden=(3,), memory="gru", memory_size=2), sequence_length=2, **OFF),
        "CartPole-v1",
    ),
    "sets": call(bx.PPO(network=THINGS, sequence_length=2, **ON), courier()),
    "graph": call(bx.DQN(network=bx.Network(hidden=(12,), set_width=6, set_rounds=1), **OFF), workshop()),
    "pool": call(bx.PPO(network=THINGS, sequence_length=2, **ON), courier(is_game=True)),
    "self-play": call(bx.DQN(network=TINY, **OFF), "parlour:TakingTurns", triggers=[bx.Evaluate(20, episodes=3)]),
    "compiled-game": call(
        bx.PPO(network=TINY, **ON), "pgx/tic_tac_toe", triggers=[bx.Evaluate(20, episodes=2, name="own", sampled=True)]
    ),
    "hindsight": call(
        bx.SAC(network=THINGS, sequence_length=2, burn_in=1, updates_per_step=0.25, **OFF),
        courier(),
        replay=bx.Replay(capacity=300, hindsight=True),
        steps=120,
        checkpoint_every=60,
    ),
    "joined": call(bx.PPO(network=TINY, **ON), "interrupted:wide"),
    "curriculum": call(bx.PPO(network=TINY, **ON), "CartPole-v1", triggers=[bx.Every(16, longer_pole)]),
    "started": call(bx.SAC(**OFF), "Pendulum-v1", start_from="experience/first.policy"),
    "neural-bandit": call(bx.NeuralBandit(network=TINY, window=20, **OFF), "environments:Masked"),
    "iql": call(bx.IQL(network=TINY, batch_size=4), dataset="experience/dataset", steps=100),
    "log": on_the_log(bx.LinUCB(window=100), steps=None),
    "log-in-replay": on_the_log(bx.NeuralBandit(network=TINY, batch_size=4), steps=100),
    "sequence": call(
        bx.PPO(network=bx.Network(hidden=(3,), set_width=6, set_rounds=1), **ON),
        bx.Env("interrupted:stops", sets={"observation": bx.Set(limit=4)}),
    ),
    "parallel-game": call(bx.PPO(network=TINY, **ON), "parlour:AllAtOnce", triggers=[bx.Evaluate(20, episodes=3)]),
    "fixed-opponent": call(
        bx.PPO(network=TINY, **ON), bx.Env("parlour:TakingTurns", opponent="experience/rival.policy", seats=("east",))
    ),
    "compiled-seat": call(
        bx.PPO(network=TINY, **ON), bx.Env("pgx/tic_tac_toe", opponent="random", seats=("player_0",))
    ),
}
"""Each starts its run in a folder, or goes on with it."""


def heavy_policy(name):
    agent = bx.PPO(network=bx.Network(hidden=(), frames=2), **ON)
    return bx.train(agent, lambda: RandomEnv(HEAVY[name], AMOUNTS), steps=8, num_envs=1, progress=False).policy


def parts():
    """What a loop by hand saves."""
    envs = bx.make_envs("Pendulum-v1", num_envs=2)
    agent = bx.DDPG(network=bx.Network(hidden=(3,), frames=2), **OFF)
    return {
        "learner": bx.Learner(agent, envs.spec, replay=bx.Replay(capacity=40), steps=100),
        "actor": bx.Actor(envs),
        "buffer": bx.ReplayBuffer(envs.spec, replay=bx.Replay(capacity=40, prioritized=True), length=2),
    }


def one_round(learner, actor, buffer):
    """Returns numbers that depend on all three."""
    rollout = actor.run(learner.collect_policy, length=6)
    metrics = learner.learn(rollout)
    buffer.add(rollout)
    return [metrics["value_loss"], *np.ravel(buffer.sample(3).rollout.action).tolist()]

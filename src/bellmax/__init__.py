"""Reinforcement learning on JAX, for people who bring their own environment."""

import sys
from typing import TYPE_CHECKING

from bellmax.lazy import lazy_names, old_module

if TYPE_CHECKING:
    from bellmax.acting.actor import Actor
    from bellmax.acting.evaluation import evaluate
    from bellmax.agents.bandits import LinearThompson, LinUCB
    from bellmax.agents.bc import BC
    from bellmax.agents.c51 import C51
    from bellmax.agents.cql import CQL
    from bellmax.agents.dqn import DQN
    from bellmax.agents.iql import IQL
    from bellmax.agents.neural_bandit import NeuralBandit
    from bellmax.agents.ppo import PPO
    from bellmax.agents.reinforce import REINFORCE
    from bellmax.agents.sac import SAC
    from bellmax.agents.td3 import DDPG, TD3
    from bellmax.data.declarations import Choice, Set
    from bellmax.data.experience import Rollout, TimeStep
    from bellmax.distributed.client import ReplayClient
    from bellmax.distributed.config import Actors
    from bellmax.distributed.server import ReplayServer
    from bellmax.envs.compiled.protocol import CompiledEnv
    from bellmax.envs.make import make_envs
    from bellmax.envs.source import Env
    from bellmax.errors import BellmaxError, BellmaxWarning, OutOfRangeWarning
    from bellmax.learning.learner import Learner
    from bellmax.maths.schedules import Schedule
    from bellmax.networks.config import Network
    from bellmax.offline.estimation import estimate
    from bellmax.offline.log import Log
    from bellmax.offline.writer import DatasetWriter
    from bellmax.policies.loading import load_policy
    from bellmax.policies.policy import Policy
    from bellmax.replay.buffer import ReplayBuffer
    from bellmax.replay.config import Replay
    from bellmax.runs.evaluate import Evaluate
    from bellmax.runs.presets import preset
    from bellmax.runs.run import Run
    from bellmax.runs.train import train
    from bellmax.runs.triggers import Every, Export
    from bellmax.storage.cache import use_compilation_cache
    from bellmax.storage.checkpoints import restore_checkpoint, save_checkpoint
    from bellmax.tuning.tune import tune

__all__ = [
    "BC", "C51", "CQL", "DDPG", "DQN", "IQL", "PPO", "REINFORCE", "SAC", "TD3",
    "Actor", "Actors", "BellmaxError", "BellmaxWarning", "Choice", "CompiledEnv", "DatasetWriter", "Env", "Evaluate",
    "Every", "Export", "Learner", "LinUCB", "LinearThompson", "Log", "Network", "NeuralBandit", "OutOfRangeWarning",
    "Policy", "Replay", "ReplayBuffer", "ReplayClient", "ReplayServer", "Rollout", "Run", "Schedule", "Set", "TimeStep",
    "estimate", "evaluate", "load_policy", "make_envs", "preset", "restore_checkpoint", "save_checkpoint", "train",
    "tune", "use_compilation_cache",
]  # fmt: skip

__getattr__ = lazy_names(
    __name__,
    {
        "agents.bandits": "LinearThompson LinUCB",
        "agents.bc": "BC",
        "agents.c51": "C51",
        "agents.cql": "CQL",
        "agents.dqn": "DQN",
        "agents.iql": "IQL",
        "agents.neural_bandit": "NeuralBandit",
        "agents.ppo": "PPO",
        "agents.reinforce": "REINFORCE",
        "agents.sac": "SAC",
        "agents.td3": "DDPG TD3",
        "distributed.client": "ReplayClient",
        "distributed.config": "Actors",
        "distributed.server": "ReplayServer",
        "envs.make": "make_envs",
        "envs.compiled.protocol": "CompiledEnv",
        "envs.source": "Env",
        "errors": "BellmaxError BellmaxWarning OutOfRangeWarning",
        "data.declarations": "Choice Set",
        "data.experience": "Rollout TimeStep",
        "networks.config": "Network",
        "offline.estimation": "estimate",
        "offline.log": "Log",
        "offline.writer": "DatasetWriter",
        "policies.policy": "Policy",
        "policies.loading": "load_policy",
        "runs.presets": "preset",
        "replay.buffer": "ReplayBuffer",
        "replay.config": "Replay",
        "acting.actor": "Actor",
        "storage.cache": "use_compilation_cache",
        "storage.checkpoints": "restore_checkpoint save_checkpoint",
        "acting.evaluation": "evaluate",
        "learning.learner": "Learner",
        "runs.run": "Run",
        "runs.evaluate": "Evaluate",
        "runs.triggers": "Every Export",
        "maths.schedules": "Schedule",
        "runs.train": "train",
        "tuning.tune": "tune",
    },
    subpackages=("agents", "envs", "tf_agents"),
)

# The reference of 0.1 listed these classes here, and programs import them for annotations.
old_module("bellmax.actions", {"data.actions": "ActionLayout"})
old_module("bellmax.distributions", {"maths.distributions": "ActionDistribution"})
old_module("bellmax.experience", {"data.experience": "Sample"})
old_module("bellmax.runtime", {})
old_module("bellmax.runtime.evaluation", {"acting.evaluation": "Evaluation"})
old_module("bellmax.schedules", {"maths.schedules": "Clock"})
old_module("bellmax.spaces", {"data.spaces": "ArraySpec"})
old_module("bellmax.specs", {"data.specs": "EnvSpec"})


def __dir__() -> list[str]:
    return __all__


if "jax" in sys.modules:  # Its settings must be made before its first computation, which may come next.
    import bellmax.compute  # noqa: F401

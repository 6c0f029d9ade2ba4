from . import agents, envs, tf_agents
from .acting.actor import Actor
from .agents.bandits import LinearThompson, LinUCB
from .agents.bc import BC
from .agents.c51 import C51
from .agents.cql import CQL
from .agents.dqn import DQN
from .agents.iql import IQL
from .agents.neural_bandit import NeuralBandit
from .agents.ppo import PPO
from .agents.reinforce import REINFORCE
from .agents.sac import SAC
from .agents.td3 import DDPG, TD3
from .data.actions import ActionLayout
from .data.declarations import Choice, Constraint, Set
from .data.experience import Rollout, Sample, TimeStep
from .data.spaces import ArraySpec
from .data.specs import EnvSpec
from .datasets.writer import DatasetWriter
from .distributed.client import ReplayClient
from .distributed.config import Actors
from .distributed.server import ReplayServer
from .envs.compiled_env import CompiledEnv
from .envs.make import make_envs
from .envs.source import Env
from .errors import BellmaxError, BellmaxWarning, OutOfRangeWarning
from .evaluation.comparisons import Comparison, Variation, compare
from .evaluation.scores import Evaluation, evaluate
from .learning.learner import Learner
from .maths.intervals import Interval
from .maths.schedules import Schedule
from .networks.config import Network
from .policies.policy import Policy, load_policy
from .replay.buffer import ReplayBuffer
from .replay.config import Replay
from .replay.ring import Drawn
from .runs.best_episode import BestEpisode
from .runs.evaluate import Evaluate
from .runs.presets import preset
from .runs.run import Run
from .runs.solve import solve, solve_all
from .runs.train import train
from .runs.triggers import Every, Export
from .search.planner import Search
from .search.solution import Solution
from .storage.cache import use_compilation_cache
from .storage.checkpoints import restore_checkpoint, save_checkpoint
from .tables.columns import Column
from .tables.estimation import Estimate, estimate
from .tables.log import Log
from .tables.schema import Table
from .tuning.tune import Study, tune

__all__ = [
    "BC", "C51", "CQL", "DDPG", "DQN", "IQL", "PPO", "REINFORCE", "SAC", "TD3",
    "ActionLayout", "Actor", "Actors", "ArraySpec", "BellmaxError", "BellmaxWarning", "BestEpisode", "Choice", "Column",
    "Comparison", "CompiledEnv", "Constraint", "DatasetWriter", "Drawn", "Env", "EnvSpec", "Estimate", "Evaluate",
    "Evaluation", "Every", "Export", "Interval", "Learner", "LinUCB", "LinearThompson", "Log", "Network",
    "NeuralBandit", "OutOfRangeWarning", "Policy", "Replay", "ReplayBuffer", "ReplayClient", "ReplayServer", "Rollout",
    "Run", "Sample", "Schedule", "Search", "Set", "Solution", "Study", "Table", "TimeStep", "Variation",
    "agents", "compare", "envs", "estimate", "evaluate", "load_policy", "make_envs", "preset", "restore_checkpoint",
    "save_checkpoint", "solve", "solve_all", "tf_agents", "train", "tune", "use_compilation_cache",
]  # fmt: skip

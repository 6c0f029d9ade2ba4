"""The parts from which a new agent is written."""

from bellmax.agents.base import OffPolicyAgent
from bellmax.agents.batches import Batch, Trajectories
from bellmax.agents.critics import ActionCritic, StateCritic
from bellmax.agents.on_policy import OnPolicyAgent
from bellmax.agents.optimizers import Trainable
from bellmax.maths.distributions import ActionDistribution
from bellmax.maths.schedules import Clock
from bellmax.policies.function import Exploration
from bellmax.policies.models import DeterministicModel, StochasticModel
from bellmax.policies.values import QModel, QValues

__all__ = [
    "ActionCritic", "ActionDistribution", "Batch", "Clock", "DeterministicModel", "Exploration", "OffPolicyAgent",
    "OnPolicyAgent", "QModel", "QValues", "StateCritic", "StochasticModel", "Trainable", "Trajectories",
]  # fmt: skip

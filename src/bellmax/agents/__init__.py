"""The parts from which a new agent is written."""

from bellmax.agents.base import OffPolicyAgent
from bellmax.agents.batches import Batch, Trajectories
from bellmax.agents.critics import ActionCritic, StateCritic
from bellmax.agents.on_policy import OnPolicyAgent
from bellmax.policies.function import Exploration
from bellmax.policies.models import DeterministicModel, StochasticModel
from bellmax.policies.values import QModel

__all__ = [
    "ActionCritic",
    "Batch",
    "DeterministicModel",
    "Exploration",
    "OffPolicyAgent",
    "OnPolicyAgent",
    "QModel",
    "StateCritic",
    "StochasticModel",
    "Trajectories",
]

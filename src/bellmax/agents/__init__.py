"""The parts from which a new off-policy agent is written."""

from bellmax.agents.base import OffPolicyAgent
from bellmax.agents.batches import Batch
from bellmax.agents.critics import ActionCritic
from bellmax.policies.function import Exploration
from bellmax.policies.models import DeterministicModel, StochasticModel
from bellmax.policies.values import QModel

__all__ = ["ActionCritic", "Batch", "DeterministicModel", "Exploration", "OffPolicyAgent", "QModel", "StochasticModel"]

"""The parts from which a new agent is written."""

from bellmax.agents.base import OffPolicyAgent
from bellmax.agents.batches import Batch, Trajectories
from bellmax.agents.on_policy import OnPolicyAgent
from bellmax.agents.optimizers import Trainable
from bellmax.data.fields import StepField
from bellmax.maths.distributions import ActionDistribution
from bellmax.maths.schedules import Clock
from bellmax.models.critics import ActionCritic, StateCritic
from bellmax.models.heads import DeterministicModel, Draw, StochasticModel
from bellmax.models.values import QModel, QValues
from bellmax.policies.function import Exploration

__all__ = [
    "ActionCritic", "ActionDistribution", "Batch", "Clock", "DeterministicModel", "Draw", "Exploration",
    "OffPolicyAgent", "OnPolicyAgent", "QModel", "QValues", "StateCritic", "StepField", "StochasticModel", "Trainable",
    "Trajectories",
]  # fmt: skip

"""Chooses the driver with the fewest compiled calls that a collector and a learner allow."""

from bellmax.acting.collectors import Collector, PureCollector, PythonCollector
from bellmax.drivers.base import Driver, TurnDriver
from bellmax.drivers.compiled import CompiledDriver
from bellmax.drivers.lockstep import LockstepDriver
from bellmax.learning.engine import LearnerEngine


def driver_for(collector: Collector, learner: LearnerEngine) -> Driver:
    replay = learner.setup.replay
    length = learner.setup.agent.collection(collector.columns).length
    if length is None or not learner.source.fuses:
        return TurnDriver(collector, learner)
    if isinstance(collector, PureCollector):
        return CompiledDriver(collector, learner, length)
    policy = learner.collect_policy
    is_on_one_device = learner.devices.count == 1 and policy.for_python_environments() is policy
    if isinstance(collector, PythonCollector) and length == 1 and replay and is_on_one_device:
        return LockstepDriver(collector, learner)
    return TurnDriver(collector, learner)

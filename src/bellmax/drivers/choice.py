"""The driver with the fewest compiled calls that a collector and a learner allow."""

from bellmax.acting.collectors import Collector, PythonCollector
from bellmax.acting.hindsight import Hindsight
from bellmax.drivers.base import Driver
from bellmax.drivers.compiled import CompiledDriver
from bellmax.drivers.lockstep import LockstepDriver
from bellmax.drivers.turns import TurnDriver
from bellmax.learning.engine import LearnerEngine


def driver_for(collector: Collector, learner: LearnerEngine, seed: int = 0) -> Driver:
    replay, network = learner.setup.replay, learner.setup.agent.network
    if replay and replay.hindsight:
        remembers = network.memory is not None or network.frames > 1
        hindsight = Hindsight(
            collector.envs, learner.setup.spec.env, replay.hindsight_goals, learner.update.carry, remembers, seed
        )
        return TurnDriver(collector, learner, hindsight)
    length = learner.setup.agent.collection(collector.columns).length
    if length is None or not learner.source.fuses:
        return TurnDriver(collector, learner)
    if collector.pure:
        return CompiledDriver(collector, collector.pure, learner, length)
    policy = learner.collect_policy
    is_in_one_place = learner.devices.count == 1 and policy.for_python_environments() is policy
    if isinstance(collector, PythonCollector) and length == 1 and replay and is_in_one_place:
        return LockstepDriver(collector, learner)
    return TurnDriver(collector, learner)

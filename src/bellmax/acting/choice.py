"""The collector for each kind of batch."""

from bellmax.acting.collectors import Collector, CompiledCollector, PythonCollector
from bellmax.acting.games import GameCollector
from bellmax.envs.base import Envs
from bellmax.envs.compiled.batch import CompiledEnvs
from bellmax.envs.games import Games


def collector_for(envs: Envs, seed: int) -> Collector:
    envs.check_repeatability()
    if isinstance(envs, Games):
        return GameCollector(envs, seed, envs.source.opponent)
    return (CompiledCollector if isinstance(envs, CompiledEnvs) else PythonCollector)(envs, seed, envs.reset(seed))

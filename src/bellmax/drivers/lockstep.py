"""Learning after every single step of Python environments."""

import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bellmax.acting.collectors import PythonCollector
from bellmax.acting.episodes import arrivals_of
from bellmax.acting.stepper import Stepper
from bellmax.agents.base import OFF_POLICY_ROUND
from bellmax.compute.packing import Packed, Packing
from bellmax.data import experience
from bellmax.drivers.base import Driver, Round
from bellmax.learning.engine import LearnerEngine, Program
from bellmax.replay.store import Inlet


class LockstepDriver(Driver):
    """Putting a rollout of one step together on the host would cost as much as the update. So the learner's call
    does it, and the host accounts for many steps at once.
    """

    def __init__(self, collector: PythonCollector, learner: LearnerEngine) -> None:
        super().__init__(learner, collector.envs, actor=collector)
        self._collector = collector
        self._packing = Packing(collector.envs.spec.blank_step((collector.envs.num_envs,)))
        self._program: Program | None = None

    def _program_for(self, stepper: Stepper) -> Program:
        def learn_from_step(inlet: Inlet, packed: Packed, before: Any, after: Any) -> Any:
            steps, records = jax.tree.map(lambda *rows: jnp.stack(rows), before, after)
            return self.learner.learn_packed(inlet, packed, stepper.assemble(self._packing.unpack(steps), records))

        return self.learner.compile(learn_from_step)

    def advance(self, until: int) -> Iterator[Round]:
        start = time.perf_counter()
        wanted = until - self.learner.steps
        reports: list[np.ndarray] = []
        steps = 0
        learning = 0.0
        with self.learner.transaction(self._collector.span()) as transaction:
            with self._collector.stepping(self.learner.collect_policy) as stepper:
                program = self._program = self._program or self._program_for(stepper)
                before = (self._packing.pack_on_host(stepper.steps[-1]), stepper.records[-1])
                for _ in range(OFF_POLICY_ROUND):
                    stepper.step(transaction.packed)
                    stepped = time.perf_counter()
                    step = stepper.steps[-1]
                    after = (self._packing.pack_on_host(step), stepper.records[-1])
                    report = transaction.run(program, before, after)
                    before = after
                    reports.append(np.asarray(report.values))
                    steps += len(step.first) - int(np.count_nonzero(step.first))
                    learning += time.perf_counter() - stepped
                    finite = reports[-1][-1]
                    if not finite or steps >= wanted:
                        break
            metrics = transaction.commit(report.merged(reports), len(reports), steps)
        self._account(time.perf_counter() - start, stepper.env_seconds, learning)
        yield Round(self._collector.episodes_in(arrivals_of(experience.stack(stepper.steps))), metrics)

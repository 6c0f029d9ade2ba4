"""A choice among the nodes of a graph: schedule jobs whose operations each need one machine."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete, Graph, GraphInstance

import bellmax as bx


class JobShop(gym.Env):
    """Each step puts one job's next operation at the end of its machine's queue. The return is minus the makespan.

    A node is an operation that is still to be done. Links lead along a job, and between rivals for a machine.
    """

    observation_space = Graph(Box(0, np.inf, (5,)), Discrete(2))

    def __init__(self, jobs=6, machines=6):
        self.shape = (jobs, machines)
        self.action_space = Discrete(jobs * machines)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.times = self.np_random.integers(1, 100, self.shape)
        self.machines = self.np_random.random(self.shape).argsort(1)
        self.done = np.zeros(self.shape[0], int)
        self.job_free, self.machine_free = map(np.zeros, self.shape)
        self.starts = np.zeros(self.shape)
        self.bound = 0
        return self.observe(), {}

    def observe(self):
        self.job, self.stage = np.nonzero(np.arange(self.shape[1]) >= self.done[:, None])
        job, machine, time = self.job, self.machines[self.job, self.stage], self.times[self.job, self.stage]
        self.job_work = self.times[:, ::-1].cumsum(1)[:, ::-1][job, self.stage]  # from this operation on
        self.machine_work = np.bincount(machine, time, self.shape[1])
        self.ready = self.stage == self.done[job]
        ahead = self.job_work[self.ready][self.ready.cumsum() - 1] - self.job_work
        self.start = np.maximum(self.job_free[job] + ahead, self.machine_free[machine])  # at the earliest
        wait = self.start - self.start.min(initial=np.inf)
        nodes = np.column_stack([time, wait, self.job_work, self.machine_work[machine], self.ready])
        along = np.flatnonzero(job[1:] == job[:-1])
        rivals = np.argwhere(np.triu(machine[:, None] == machine, 1))
        rivals = np.where(self.start[rivals[:, :1]] <= self.start[rivals[:, 1:]], rivals, rivals[:, ::-1])
        links = np.concatenate([np.column_stack([along, along + 1]), rivals])
        return GraphInstance(nodes, (np.arange(len(links)) >= len(along)).astype(int), links)

    def action_masks(self):
        return self.ready

    def step(self, node):
        job, stage = self.job[node], self.stage[node]
        self.starts[job, stage] = self.start[node]
        self.job_free[job] = self.machine_free[self.machines[job, stage]] = self.start[node] + self.times[job, stage]
        self.done[job] += 1
        graph = self.observe()
        before = self.bound
        self.bound = max((self.start + self.job_work).max(initial=0), (self.machine_free + self.machine_work).max())
        return graph, float(before - self.bound), not len(self.job), False, {}

    def dispatch(self, priority):
        """A dispatching rule: of the operations that can start first, the one of the highest priority."""
        soonest = self.ready & (self.start == self.start[self.ready].min())
        return np.argmax(np.where(soonest, priority, -np.inf))


def declared(jobs=6, machines=6):
    links = jobs * (machines - 1) + machines * jobs * (jobs - 1) // 2
    sets, choices = {"observation": bx.Set(edge_limit=links)}, {"action": bx.Choice(among="observation")}
    return bx.Env(JobShop, args={"jobs": jobs, "machines": machines}, sets=sets, choices=choices)


if __name__ == "__main__":
    run = bx.train(bx.PPO(), declared(4, 3), steps=12_000)
    makespan, first = -bx.evaluate(run.policy, declared(4, 3), episodes=200).returns.mean(), -run.history[0]["return"]
    print(f"The makespan is {makespan:.0f}, where random dispatching takes {first:.0f}.")
    assert makespan < 0.85 * first

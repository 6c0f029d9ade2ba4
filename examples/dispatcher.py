"""Train on random job shops, and then search for a good schedule of the one that is to be run."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

import bellmax as bx


class Dispatcher(gym.Env):
    """Each step puts one job's next operation at the end of its machine's queue. The return is minus the makespan.

    These are the decisions of job_shop.py. Here the observation has one row for each job, so a step costs far less.
    `options` may give the `times` and `machines` of each job's operations, which are otherwise random.
    """

    def __init__(self, jobs=10, machines=10):
        self.shape = (jobs, machines)
        self.observation_space = Dict(jobs=Box(-np.inf, np.inf, (jobs, 10)), left=MultiBinary(jobs))
        self.action_space = Discrete(jobs)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        drawn = {
            "times": self.np_random.integers(1, 100, self.shape),
            "machines": self.np_random.random(self.shape).argsort(1),
        }
        given = drawn | (options or {})
        # Two operations of no length at the end of each job spare `observe` any special cases.
        self.times, self.machines = (np.pad(given[name], ((0, 0), (0, 2))) for name in ("times", "machines"))
        self.jobs, self.stage = np.arange(self.shape[0]), np.zeros(self.shape[0], int)
        self.job_free, self.machine_free = map(np.zeros, self.shape)
        self.job_work = self.times.sum(1)
        self.machine_work = np.bincount(self.machines.ravel(), self.times.ravel())
        self.starts, self.bound = np.zeros(self.shape), 0
        return self.observe(), {}

    def observe(self):
        left = self.stage < self.shape[1]
        time, machine = self.times[self.jobs, self.stage], self.machines[self.jobs, self.stage]
        next_time, next_machine = self.times[self.jobs, self.stage + 1], self.machines[self.jobs, self.stage + 1]
        free = self.machine_free[machine]
        self.start = start = np.maximum(self.job_free, free)
        job_end, machine_end = start * left + self.job_work, self.machine_free + self.machine_work
        self.least_makespan = least = max(job_end.max(), machine_end.max())
        rivals = (machine[:, None] == machine) & left & (start < (start + time)[:, None])
        columns = [
            time,
            start - np.where(left, start, least).min(),  # how long it waits
            start - free,  # how long its machine would idle
            least - job_end,
            least - machine_end[machine],
            least - (rivals * job_end).max(1),
            self.job_work / self.shape[1],
            next_time,
            self.machine_free[next_machine] - start - time,
            least - machine_end[next_machine],
        ]
        return {"jobs": np.array(columns, np.float32).T * left[:, None], "left": left}

    def step(self, job):
        stage = self.stage[job]
        time, machine = self.times[job, stage], self.machines[job, stage]
        self.starts[job, stage] = self.start[job]
        self.job_free[job] = self.machine_free[machine] = self.start[job] + time
        self.job_work[job] -= time
        self.machine_work[machine] -= time
        self.stage[job] += 1
        observation, before = self.observe(), self.bound
        self.bound = self.least_makespan
        return observation, float(before - self.bound), not self.job_work.any(), False, {}


def most_work_left(observation):
    """A dispatching rule: of the jobs that can start first, the one with the most work left."""
    wait, work = observation["jobs"][:, 1], observation["jobs"][:, 6]
    return np.argmax(np.where(wait == 0, work, -1))


def declared(jobs=10, machines=10):
    sets, choices = {"jobs": bx.Set(present="left")}, {"action": bx.Choice(among="jobs")}
    return bx.Env(Dispatcher, args={"jobs": jobs, "machines": machines}, sets=sets, choices=choices)


if __name__ == "__main__":
    policy = bx.train(bx.PPO(), declared(6, 6), steps=30_000).policy
    solution = bx.solve(policy, declared(6, 6), seed=1, steps=10_000)
    print(f"The policy's schedule takes {-solution.policy_return:.0f}, and with search {-solution.episode_return:.0f}.")
    assert solution.episode_return > solution.policy_return

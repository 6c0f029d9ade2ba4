"""Games for tests."""

import os

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv

SEATS = ["north", "east", "south"]


class Unruly:
    """Players come and go by chance, and anyone may be paid at any time. It keeps the seed and moves of each game."""

    metadata = {"name": "unruly"}
    possible_agents = SEATS

    def __init__(self):
        self.record = []

    def observation_space(self, agent):
        return Box(-np.inf, np.inf, (3,))

    def action_space(self, agent):
        return Discrete(3, start=1)

    def begin(self, seed):
        self.record.append((seed, []))
        self.rng, self.total, self.agents = np.random.default_rng(seed), 0, SEATS[:2]

    def observe(self, agent):
        return np.float32([SEATS.index(agent), len(self.record[-1][1]), self.total])

    def info(self):
        return {"action_mask": np.arange(3) != self.total % 3, "total": self.total}

    def take(self, actions):
        assert all(action - 1 != self.total % 3 for action in actions)
        self.total += int(sum(actions))
        absent = [seat for seat in SEATS if seat not in self.agents]
        return absent[:1] if self.rng.random() < 0.08 else []


class TakingTurns(Unruly, AECEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        for agent in self.agents:
            self.admit(agent)
        self.agent_selection = "north"

    def admit(self, agent):
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False
        self.infos[agent] = self.info()

    def step(self, action):
        self.record[-1][1].append(action)
        if action is None:
            return self._was_dead_step(action)
        self._cumulative_rewards[self.agent_selection] = 0
        for agent in self.take([action]):
            self.agents.append(agent)
            self.admit(agent)
        for agent in self.agents:
            self.rewards[agent], self.infos[agent] = int(self.rng.integers(-3, 4)), self.info()
            self.terminations[agent], self.truncations[agent] = self.rng.random(2) < (0.1, 0.03)
        self._accumulate_rewards()
        staying = [agent for agent in self.agents if not self.terminations[agent] and not self.truncations[agent]]
        self.agent_selection = str(self.rng.choice(staying or self.agents))
        self._deads_step_first()


class AllAtOnce(Unruly, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.begin(seed)
        return {agent: self.observe(agent) for agent in self.agents}, dict.fromkeys(self.agents, self.info())

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents)
        self.record[-1][1].append(actions)
        shown = self.agents + self.take(list(actions.values()))
        rewards = {agent: int(self.rng.integers(-3, 4)) for agent in shown}
        ended, cut = ({agent: agent in actions and self.rng.random() < p for agent in shown} for p in (0.15, 0.05))
        self.agents = [agent for agent in shown if not ended[agent] and not cut[agent]]
        return {agent: self.observe(agent) for agent in shown}, rewards, ended, cut, dict.fromkeys(shown, self.info())


class Mortal(TakingTurns):
    """Its process dies once."""

    def step(self, action):
        if len(self.record) > 5 and not os.path.exists("died"):  # noqa: PTH110
            open("died", "w").close()  # noqa: PTH123
            os._exit(1)
        return super().step(action)


class InRotation(AECEnv):
    """Gymnasium environments, one for each seat, which move in a fixed order until one of them ends."""

    metadata = {"name": "in_rotation"}

    def __init__(self, makers, order=None):
        self.envs = {f"seat_{number}": make() for number, make in enumerate(makers)}
        self.possible_agents = list(self.envs)
        self.order = [self.possible_agents[number] for number in order or range(len(makers))]

    def observation_space(self, agent):
        return self.envs[agent].observation_space

    def action_space(self, agent):
        return self.envs[agent].action_space

    def observe(self, agent):
        return self.seen[agent]

    def reset(self, seed=None, options=None):
        self.agents, self.moves, self.agent_selection = list(self.envs), 0, self.order[0]
        self.seen, self.infos = {}, {}
        for number, (agent, env) in enumerate(self.envs.items()):
            self.seen[agent], self.infos[agent] = env.reset(seed=seed + number)
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)

    def step(self, action):
        if action is None:
            return self._was_dead_step(action)
        mover = self.agent_selection
        self._cumulative_rewards[mover] = 0
        self._clear_rewards()
        self.seen[mover], self.rewards[mover], ended, cut, self.infos[mover] = self.envs[mover].step(action)
        self._accumulate_rewards()
        self.terminations, self.truncations = dict.fromkeys(self.agents, ended), dict.fromkeys(self.agents, cut)
        self.moves += 1
        self.agent_selection = self.order[self.moves % len(self.order)]

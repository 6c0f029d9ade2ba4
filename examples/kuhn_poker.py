"""Kuhn's poker (1950), where only a player who sometimes bluffs cannot be exploited. It needs the games extra."""

import itertools

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv

import bellmax as bx

OPEN = ("", "c", "b", "cb")
"""The checks and bets after which a player must decide."""
DEALS = list(itertools.permutations(range(3), 2))


def view(card, bids):
    return np.concatenate([np.eye(3)[card], np.eye(4)[OPEN.index(bids)] if bids in OPEN else np.zeros(4)], dtype="f4")


def winnings(deal, bids):
    """Of the opener. Each has put in one chip, and a bet is one more."""
    if bids.endswith("bc"):
        return 1 if len(bids) == 2 else -1
    return (2 if bids.endswith("b") else 1) * np.sign(deal[0] - deal[1])


class KuhnPoker(AECEnv):
    """Three cards and two players. Action 0 checks or folds, and 1 bets or calls."""

    metadata = {"name": "kuhn_poker"}
    possible_agents = ["opener", "dealer"]

    def observation_space(self, agent):
        return Box(0, 1, (7,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.deal = DEALS[np.random.default_rng(seed).integers(len(DEALS))]
        self.bids = ""
        self.agents = list(self.possible_agents)
        self.agent_selection = "opener"
        self.rewards = dict.fromkeys(self.agents, 0)
        self._cumulative_rewards = dict.fromkeys(self.agents, 0)
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return view(self.deal[self.possible_agents.index(agent)], self.bids)

    def step(self, action):
        if action is None:
            self._was_dead_step(action)
            return
        self.bids += "cb"[action]
        self.agent_selection = self.possible_agents[len(self.bids) % 2]
        if self.bids not in OPEN:
            chips = int(winnings(self.deal, self.bids))
            self.rewards = {"opener": chips, "dealer": -chips}
            self.terminations = dict.fromkeys(self.agents, True)
            self._accumulate_rewards()


def exploitability(chance_of_a_bet):
    """The chips that the best reply wins in a hand, on average over both seats."""

    def reply(seat, bids, reach):
        """`reach` is the chance of getting here for each deal in which the replier has one same card."""
        if bids not in OPEN:
            return sum(chance * (1 - 2 * seat) * winnings(deal, bids) for deal, chance in reach.items())
        if len(bids) % 2 == seat:
            return max(reply(seat, bids + bid, reach) for bid in "cb")
        betting = {deal: chance * chance_of_a_bet(view(deal[1 - seat], bids)) for deal, chance in reach.items()}
        checking = {deal: reach[deal] - betting[deal] for deal in reach}
        return reply(seat, bids + "b", betting) + reply(seat, bids + "c", checking)

    hands = itertools.product(range(2), range(3))
    return sum(reply(seat, "", {deal: 1 / 6 for deal in DEALS if deal[seat] == card}) for seat, card in hands) / 2


if __name__ == "__main__":
    policy = bx.train(bx.PPO(), KuhnPoker, steps=200_000).policy
    mixed = exploitability(lambda seen: policy.probabilities(seen)[1])
    greedy = exploitability(lambda seen: policy.act(seen)[0])
    print(
        f"The best reply wins {mixed:.3f} chips a hand from the sampled policy, and {greedy:.3f} from the greedy one."
    )
    assert mixed < 0.1 < greedy

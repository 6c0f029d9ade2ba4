"""Tree search for games whose moves are not random, with the guide's priors and values (Silver et al. 2018)."""

import contextlib
import math
from typing import Any

import numpy as np

from bellmax.maths.distributions import ILLEGAL
from bellmax.search.alternatives import alternatives
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import BudgetSpentError, Position

TEMPERATURE, UNIFORM_SHARE = 2.0, 0.5
"""A trained policy is too sure of itself for a search to question it, so its priors are flattened in two ways."""
LEAVES_AT_ONCE = 8
MOST_MOVES = 1024
MOST_CONTINUOUS_MOVES = 16


def priors_of(scores: Any, xp: Any) -> Any:
    weights, is_legal = xp.exp((scores - scores.max()) / TEMPERATURE), scores > ILLEGAL / 2
    return (1 - UNIFORM_SHARE) * weights / weights.sum() + UNIFORM_SHARE * is_legal / is_legal.sum()


class TreeNode:
    def __init__(self, position: Position, estimate: np.ndarray) -> None:
        self.position = position
        self.value = self._estimate = estimate
        """Each seat's expected return."""
        self.visits = 1
        self.is_exact = position.is_over
        """Whether the value is the result of best play, proven from the ends of the game."""
        self.actions: list[bytes] = []
        self.priors: list[float] = []
        self.children: dict[int, TreeNode | None] = {}
        """The nodes after the actions that were tried, by index. One that is being evaluated is None."""
        self.waiting = 0
        """The number of leaves below that are being evaluated."""

    def update(self) -> None:
        """The value is the mean over the unproven moves by their visits, unless a proven move is better."""
        self.visits += 1
        proven = [child.value for child in self.children.values() if child and child.is_exact]
        others = [child for child in self.children.values() if child and not child.is_exact]
        total = sum((child.visits * child.value for child in others), self._estimate)
        self.is_exact = len(proven) == len(self.actions)
        values = proven if self.is_exact else [*proven, total / (1 + sum(child.visits for child in others))]
        self.value = max(values, key=lambda value: value[self.position.seat])


class TreeSearch:
    """A critic gives only the mover's value, so unless the game `is_zero_sum`, a leaf's value comes from a rollout."""

    def __init__(self, sandbox: Sandbox, is_zero_sum: bool, horizon: int, rng: np.random.Generator) -> None:
        self._sandbox, self._simulator, self._horizon, self._rng = sandbox, sandbox.simulator, horizon, rng
        self._uses_critic = is_zero_sum and sandbox.guide.has_values
        self._lowest, self._highest = math.inf, -math.inf

    def best_action(self, position: Position) -> bytes:
        root = TreeNode(position, self._estimate(position))
        self._list_moves(root)
        with contextlib.suppress(BudgetSpentError):
            while len(root.actions) > 1 and not root.is_exact:
                count = min(LEAVES_AT_ONCE, root.visits, int(self._simulator.limit - self._simulator.steps)) or 1
                self._sandbox.play((self._grown(root) for _ in range(count)), self._uses_critic)
        tried = {root.actions[index]: child for index, child in root.children.items() if child}
        finalists = [move for move in tried if tried[move].is_exact]  # They get no more visits, but need none.
        if unproven := [move for move in tried if not tried[move].is_exact]:
            finalists.append(max(unproven, key=lambda move: (tried[move].visits, tried[move].value[position.seat])))
        return max(finalists, key=lambda move: tried[move].value[position.seat], default=position.advice.action)

    def _list_moves(self, node: TreeNode) -> None:
        rows, own = self._simulator.rows, node.position.advice.action
        count = MOST_CONTINUOUS_MOVES if rows.spec.layout.amounts else MOST_MOVES
        others = alternatives(rows, node.position, own, count, self._rng)
        node.actions = [own, *(each.action for each in others)]
        node.priors = priors_of(-np.array([0.0, *(each.surprise for each in others)]), np).tolist()

    def _grown(self, root: TreeNode) -> Line[None]:
        """Adds the most promising leaf, and passes its value up."""
        path = [root]
        while (index := self._choice(path[-1])) is not None and (child := path[-1].children.get(index)):
            path.append(child)
        if index is None:
            return
        parent = path[-1]
        parent.children[index] = None
        for node in path:
            node.waiting += 1
        position = self._sandbox.restore(parent.position, int(self._rng.integers(2**63)))
        self._sandbox.step(position, parent.actions[index])
        if not position.is_over:
            yield position
        saved = self._sandbox.save(position)
        if not self._uses_critic and not position.is_over:
            self._sandbox.step(position, position.advice.action)
            yield from self._sandbox.follow(position, len(saved.actions) + self._horizon)
        parent.children[index] = TreeNode(saved, self._estimate(position))
        for node in reversed(path):
            node.waiting -= 1
            node.update()

    def _estimate(self, position: Position) -> np.ndarray:
        returns = self._simulator.returns(position.totals)
        if self._uses_critic and not position.is_over:
            returns = returns + np.where(np.arange(2) == position.seat, 1, -1) * position.advice.value
        self._lowest, self._highest = min(self._lowest, returns.min()), max(self._highest, returns.max())
        return returns

    def _choice(self, node: TreeNode) -> int | None:
        """Returns the move to look into, or None if all are proven or being evaluated."""
        if not node.actions:
            self._list_moves(node)
        seat, best, choice = node.position.seat, -math.inf, None
        weight = ((self._highest - self._lowest) or 1.0) * math.sqrt(node.visits + node.waiting)
        for index, prior in enumerate(node.priors):
            if index not in node.children:  # The priors fall, so no later move that is untried could score more.
                return index if node.value[seat] + weight * prior > best else choice
            if (child := node.children[index]) and not child.is_exact:
                score = child.value[seat] + weight * prior / (1 + child.visits + child.waiting)
                best, choice = (score, index) if score > best else (best, choice)
        return choice

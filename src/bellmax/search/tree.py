"""Tree search for games whose moves are not random, with the guide's priors and values (Silver et al. 2018)."""

import contextlib
import math
from dataclasses import dataclass, field

import numpy as np

from bellmax.search.alternatives import alternatives
from bellmax.search.beam import T
from bellmax.search.sandbox import Line, Sandbox
from bellmax.search.simulators import BudgetSpentError, Position

EXPLORATION = T("C", 1.0)
"""The weight of the priors, against values that are scaled to the range that the tree has seen."""
TEMPERATURE = T("TEMP", 2.0)
"""A trained policy is too sure of itself for a search to question it, so its priors are flattened."""
LEAVES_AT_ONCE = int(T("LEAVES", 8))
MOST_MOVES = 1024
MOST_CONTINUOUS_MOVES = 16


@dataclass(eq=False)
class TreeNode:
    position: Position
    """The saved position."""
    estimate: np.ndarray
    """Each seat's expected return, as the mean over the leaves below."""
    visits: int = 1
    is_exact: bool = False
    """Whether the estimate is the result of best play, proven from the ends of the game."""
    actions: list[bytes] = field(default_factory=list)
    priors: list[float] = field(default_factory=list)
    children: dict[int, "TreeNode | None"] = field(default_factory=dict)
    """The nodes after the actions that were tried, by index. One that is being evaluated is None."""
    waiting: int = 0
    """The number of leaves below that are being evaluated."""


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
        tried = [(index, child) for index, child in root.children.items() if child]
        if not tried:
            return position.advice.action
        seat, (index, child) = position.seat, max(tried, key=lambda each: (each[1].visits, -each[0]))
        if unproven := [each for each in tried if not each[1].is_exact]:
            index, child = max(unproven, key=lambda each: (each[1].visits, each[1].estimate[seat]))
        for other, proven in tried:  # Proven moves get no more visits, so they are judged by their values.
            if proven.is_exact and (proven.estimate[seat], root.is_exact) > (child.estimate[seat], child.is_exact):
                index, child = other, proven
        return root.actions[index]

    def _list_moves(self, node: TreeNode) -> None:
        rows, own = self._simulator.rows, node.position.advice.action
        count = MOST_CONTINUOUS_MOVES if rows.spec.layout.amounts else MOST_MOVES
        others = alternatives(rows, node.position, own, count, self._rng)
        weights = np.exp(-np.array([0.0, *(each.surprise for each in others)]) / TEMPERATURE)
        node.actions, node.priors = [own, *(each.action for each in others)], (weights / weights.sum()).tolist()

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
        leaf = parent.children[index] = TreeNode(saved, self._estimate(position), is_exact=saved.is_over)
        for node in reversed(path):
            node.waiting -= 1
            node.visits += 1
            node.estimate = node.estimate + (leaf.estimate - node.estimate) / node.visits
            self._try_to_prove(node)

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
        weight = EXPLORATION * ((self._highest - self._lowest) or 1.0) * math.sqrt(node.visits + node.waiting)
        for index, prior in enumerate(node.priors):
            if index not in node.children:  # The priors fall, so no later move that is untried could score more.
                return index if node.estimate[seat] + weight * prior > best else choice
            if (child := node.children[index]) and not child.is_exact:
                score = child.estimate[seat] + weight * prior / (1 + child.visits + child.waiting)
                best, choice = (score, index) if score > best else (best, choice)
        return choice

    def _try_to_prove(self, node: TreeNode) -> None:
        seat, proven = node.position.seat, [each for each in node.children.values() if each and each.is_exact]
        if proven:
            best = max(proven, key=lambda child: child.estimate[seat])
            node.is_exact = len(proven) == len(node.actions)
            if node.is_exact or best.estimate[seat] > node.estimate[seat]:  # The mover can get at least this much.
                node.estimate = best.estimate

"""A simulator together with its guide, and the loop that lets many lines of play share each call of the guide."""

from collections.abc import Generator, Iterable
from typing import TypeVar

from bellmax.search.guides import Guide
from bellmax.search.simulators import Position, Simulator

Result = TypeVar("Result")
Line = Generator[Position, None, Result]
"""A line of play. It yields a live position whenever it needs the guide's advice there, and returns its result."""


class Sandbox:
    def __init__(self, simulator: Simulator, guide: Guide) -> None:
        self.simulator = simulator
        self.guide = guide
        self.step = simulator.step

    def save(self, position: Position) -> Position:
        saved = self.simulator.save(position)
        saved.memory = self.guide.saved(position.memory)
        return saved

    def restore(self, saved: Position, seed: int | None) -> Position:
        position = self.simulator.restore(saved, seed)
        position.memory = self.guide.restored(saved.memory)
        return position

    def play(self, lines: Iterable[Line[Result]], with_values: bool = False) -> list[Result]:
        """Plays the lines side by side, and returns their results in order. A line starts once there is room for it."""
        waiting = enumerate(lines)
        room = self.simulator.at_once
        results: dict[int, Result] = {}
        running: list[tuple[int, Line[Result]]] = []
        while True:
            asking: list[tuple[int, Line[Result], Position]] = []
            while entry := running.pop() if running else len(asking) < room and next(waiting, None):
                try:
                    asking.append((*entry, next(entry[1])))
                except StopIteration as end:
                    results[entry[0]] = end.value
            if not asking:
                return [results[number] for number in sorted(results)]
            self.guide.advise([position for *_, position in asking], with_values)
            running = [(number, line) for number, line, _ in reversed(asking)]

    def follow(self, position: Position, until: float) -> Line[Position]:
        """Lets the guide play until the episode ends, or has `until` steps. The last position has its advice."""
        while not position.is_over:
            yield position
            if len(position.actions) >= until:
                break
            self.step(position, position.advice.action)
        return position

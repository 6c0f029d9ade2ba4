"""Steps one game into its row of each seat's buffer."""

import zlib
from collections.abc import Sequence

from bellmax.data import readers, spaces
from bellmax.data.declarations import Declarations
from bellmax.data.fields import StepField
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs.buffers import StepBuffer
from bellmax.envs.python.runner import Description, Runner
from bellmax.errors import BellmaxError
from bellmax.games.pettingzoo import Game, Turn

FLAGS = tuple(StepField(name, dtype="bool", producer="environment") for name in ("has_turn", "began", "over"))
"""The fields by which a game's rows say what happened. The last two are set only in the first seat's row."""


class GameRunner(Runner):
    env: Game

    def __init__(self, game: Game, index: int, declared: Declarations, warn_once: Warn) -> None:
        super().__init__(game, index, declared, warn_once)
        if declared.reward_weights:
            raise BellmaxError("A game pays each seat one number, so it cannot have reward_weights. Put parts in info.")
        game.warn_once = warn_once
        self.seats = tuple(map(str, game.agents))
        self._writing: int | None = None
        with self._naming_failures():
            infos = [(turn.seat, turn.info) for turn in game.reset(seed=0)] + game.waiting_infos()
            shown = game.spaces()
        # Some games give a mask only to whoever is to move, so seats with the same actions are taken to be alike.
        masked = [shown[seat][1] for seat, info in infos if declared.mask_key in readers.read_info(info, (), warn_once)]
        learner = next((seat for seat, name in enumerate(self.seats) if name in declared.seats), 0)
        undeclared = Declarations(declared.mask_key, declared.info, constraints=declared.constraints)
        specs = [
            EnvSpec.of(*pair, pair[1] in masked, declared if pair == shown[learner] else undeclared) for pair in shown
        ]
        self.description = Description(
            specs=tuple(spec.with_fields(FLAGS) for spec in specs),
            mask_source=readers.mask_source(specs[learner], declared.mask_key, has_method=False),
            seats=self.seats,
            batch_class="bellmax.games.collector:PythonGames",
            derives_seeds=True,
        )

    def attach(self, buffers: Sequence[StepBuffer]) -> None:
        """Fills each seat's row with a valid observation, since the row is read even before the seat's first turn."""
        super().attach(buffers)
        for buffer in buffers:
            space = buffer.spec.observation
            fillers = space.flatten(spaces.nearest_to_zero(space, ()))
            for column, filler in zip(buffer.observation, fillers, strict=True):
                column[self.index] = filler

    def _begin(self, seed: int | None) -> None:
        self._write(self.env.reset(seed), began=True)

    def _advance(self) -> None:
        self._write(self.env.step([self.slots[seat].action() for seat in self.env.due]), began=False)

    def _idle(self) -> None:
        self._set_flags(began=False, over=False)

    def _set_flags(self, began: bool, over: bool) -> None:
        for slot in self.slots:
            slot.fields["has_turn"][...] = False
        fields = self.slots[0].fields
        fields["began"][...], fields["over"][...] = began, over

    def _write(self, turns: list[Turn], began: bool) -> None:
        self.needs_reset = self.env.is_over
        self._set_flags(began, over=self.needs_reset)
        for turn in turns:
            self._writing = turn.seat
            self.shown[turn.seat] = turn.observation, turn.info
            slot = self.slots[turn.seat]
            slot.fields["has_turn"][...] = True
            if turn.observation is None and turn.terminated:
                slot.write_unseen(turn.first, turn.reward, terminated=True, info=turn.info)
            else:
                slot.write(*turn[1:])
                self.digest = zlib.crc32(slot.row, self.digest)
        self._writing = None

    def place(self, buffer: int | None) -> str:
        seat = self._writing if buffer is None else buffer
        seats = self.env.due if seat is None else [seat]
        named = f", seat {self.seats[seats[0]]!r}" if len(seats) == 1 else ""
        return f"Game {self.index} of {self.env.name}, move {self.steps}{named}"

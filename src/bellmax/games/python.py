"""A batch of games written in Python."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from bellmax.envs.python.batch import PythonBatch
from bellmax.envs.python.group import Form
from bellmax.games.batch import Games
from bellmax.games.collector import GameCollector
from bellmax.games.runner import FLAGS
from bellmax.games.scores import Move


class PythonGames(PythonBatch, Games):
    collector_class = GameCollector

    def _take_form(self, form: Form) -> None:
        self._seat(form.seats, [dataclasses.replace(spec, fields=spec.fields[: -len(FLAGS)]) for spec in form.specs])

    def move(self, actions: Sequence[Any]) -> Move:
        steps = self._exchange(actions)
        flags = np.array([[step.fields.pop(flag.name) for flag in FLAGS] for step in steps])
        return Move(steps, has_turn=flags[:, 0], began=flags[0, 1], over=flags[0, 2])

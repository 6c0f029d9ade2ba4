"""Keeps the stored policies that a run plays against, so that they stay the same whatever happens to their files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bellmax.acting.rules import stored_policy
from bellmax.envs.source import Env
from bellmax.errors import warn
from bellmax.games.opponents import OPPONENT, names_a_policy
from bellmax.runs.evaluate import Evaluate
from bellmax.runs.experiment import Experiment
from bellmax.settings.resolution import with_defaults
from bellmax.settings.schema import SomeSettings, with_given_names
from bellmax.settings.tags import Resolved
from bellmax.storage.folder import RunFolder


class KeptOpponents:
    """Reads each named policy once. A new run saves a copy in its folder, and a resumed run reads that copy."""

    def __init__(self, folder: RunFolder | None, is_resumed: bool) -> None:
        self._folder = folder
        self._is_resumed = is_resumed
        self._read: dict[str, Resolved] = {}
        self._unsaved: list[Resolved] = []

    def in_plan(self, plan: Experiment) -> Experiment:
        """Returns a copy of the plan in which each opponent's name carries its loaded policy."""
        for name in ("env", "evaluate", "triggers"):
            plan = _with(plan, name, self._within(getattr(plan, name)))
        return plan

    def in_env(self, env: Env) -> Env:
        return _with(env, "opponent", self._resolved(env.opponent))

    def save(self) -> None:
        assert self._folder is not None
        for name in self._unsaved:
            name.value.save(self._folder.opponent(name))

    def _within(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self._within, value))
        if isinstance(value, Evaluate):
            return _with(_with(value, "opponent", self._resolved(value.opponent)), "env", self._within(value.env))
        return self.in_env(value) if isinstance(value, Env) else value

    def _resolved(self, opponent: Any) -> Any:
        if isinstance(opponent, Mapping):
            return {seat: self._resolved(each) for seat, each in opponent.items()}
        if type(opponent) is not str or not names_a_policy(opponent):
            return opponent
        if opponent not in self._read:
            self._read[opponent] = self._load(Resolved(opponent))
        return self._read[opponent]

    def _load(self, name: Resolved) -> Resolved:
        if self._folder and self._is_resumed:
            if (copy := self._folder.opponent(name)).exists():
                name.value = stored_policy(copy, OPPONENT)
                return name
            _warn_if_trained_since(name, self._folder)
        name.value = stored_policy(name, OPPONENT)
        self._unsaved.append(name)
        return name


def _with(settings: SomeSettings, name: str, value: Any) -> SomeSettings:
    """Returns a copy in which the setting counts as given exactly if it did before."""
    if value is getattr(settings, name):
        return settings
    return with_given_names(with_defaults(settings, **{name: value}), settings.given_names)


def _warn_if_trained_since(name: str, folder: RunFolder) -> None:
    """Warns if the opponent has been trained since this run began, going by the times in their two logs."""
    path = Path(name).expanduser()
    if not folder.configuration.exists() or name not in str(folder.settings()):
        return
    own, theirs = folder.rows(), RunFolder(path if path.is_dir() else path.parent).rows()
    if own and theirs and theirs[-1].get("time", 0) > own[0].get("time", 0):
        warn(
            f"The opponent {name} has been trained further since the run in {folder.path} began, and that run holds "
            "no copy of it. The opponent plays as it is now."
        )

"""Treats a stored run as data. A setting that could run code or write elsewhere is used only if the user names it."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from bellmax.envs.source import Env
from bellmax.envs.stored_names import Refusal, StoredNames
from bellmax.errors import BellmaxError, shell_word
from bellmax.runs.experiment import RUN_BASELINE, Experiment
from bellmax.storage.imports import lies_in

ACTORS = "actors"
"""The word that the user must allow for Ray to start beside a stored folder that has Python files."""


def texts_in(table: Mapping[str, Any]) -> frozenset[str]:
    """Returns every text in the user's flags or settings that concerns environments, rules or actors."""

    def texts(value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, part in value.items():
                yield from (f"{key}={part}", *texts(part))
        elif isinstance(value, list | tuple):
            yield from (text for part in value for text in texts(part))
        elif isinstance(value, str):
            yield value

    settings = [
        table.get(name) for name in ("env", "evaluate", "baseline", RUN_BASELINE, "start_from", ACTORS, "allow")
    ]
    return frozenset(texts(settings)) | ({ACTORS} if isinstance(table.get(ACTORS), Mapping) else set())


def as_flag(refusals: Iterable[Refusal]) -> str:
    return " ".join(["--allow", *dict.fromkeys(shell_word(each.text) for each in refusals)])


class StoredFile(NamedTuple):
    """A stored file of settings, with the folder that it came in, if any, and the texts that the user allowed."""

    path: Path
    folder: Path | None
    allowed: frozenset[str]
    offers_flag: bool = True
    """Whether the user can pass `--allow`, so that a refusal should suggest it."""

    def check_env(self, env: Env) -> None:
        self._refuse(StoredNames(self.folder, self.allowed).of_env(env))

    def check_rule(self, name: str) -> None:
        self._refuse(StoredNames(self.folder, self.allowed).of_player(name))

    def check(self, *plans: Experiment) -> None:
        self._refuse(refusal for plan in plans for refusal in self._refusals(plan))

    def _refusals(self, plan: Experiment) -> Iterator[Refusal]:
        names = StoredNames(self.folder, self.allowed)
        for env in (plan.env, *(trigger.env for trigger in plan.evaluations)):
            if isinstance(env, Env | str):
                yield from names.of_env(Env.of(env))
        for trigger in plan.evaluations:
            yield from names.of_player(trigger.opponent)
        yield from names.of_player(plan.baseline)
        yield from names.of_player(plan.rule)
        if plan.actors and plan.actors.address and plan.actors.address not in self.allowed:
            yield Refusal(plan.actors.address, "is a cluster that would get your code and could run its own here")
        if plan.actors and ACTORS not in self.allowed and self._has_code_within_reach():
            yield Refusal(ACTORS, "on Ray import from the current directory, which reaches the folder's Python files")

    def _has_code_within_reach(self) -> bool:
        if self.folder is None or not (lies_in(Path.cwd(), self.folder) or self.folder.parent == Path.cwd()):
            return False
        return any(path.suffix in (".py", ".pyc", ".so", ".pyd") for path in self.folder.rglob("*"))

    def _refuse(self, refusals: Iterable[Refusal]) -> None:
        if found := list(dict.fromkeys(refusals)):
            flag = f", or add to the command: {as_flag(found)}" if self.offers_flag else "."
            raise BellmaxError(
                f"{self.path} is stored data, and asks for more than stored data may do: "
                f"{'; '.join(f'{each.text!r} {each.reason}' for each in found)}. "
                f"If you trust this, give the same settings yourself{flag}"
            )

"""A study's folder and its record."""

import contextlib
import dataclasses
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bellmax.errors import BellmaxError, FileError
from bellmax.runs.writer import how_to_resume, locked
from bellmax.storage import files, migrations
from bellmax.storage.folder import STUDY_RECORD, RunFolder
from bellmax.tuning.space import SearchSpace, TrialValues, contains

BASE = 0
"""The number of the trial that has the default settings."""


@dataclass
class Trial:
    number: int
    values: TrialValues
    state: Literal["complete", "pruned", "failed"] = "complete"
    evaluations: list[tuple[int, float]] = field(default_factory=list)
    """The number and the score of each evaluation."""
    error: str | None = None
    repeats: dict[str, float | None] = field(default_factory=dict)
    """The score on each fresh seed, or None where that run failed."""

    @property
    def score(self) -> float:
        return self.evaluations[-1][1]


@dataclass
class StudyRecord:
    """The stored state of a study. It holds only trials that have ended, so one that was killed starts again."""

    space: SearchSpace
    wanted: int
    repeats: int
    seed_offset: int
    """A number that is added to every seed, so that studies with neighbouring seeds share none."""
    episodes: int
    """The episodes of each evaluation, unless the user gave an `Evaluate`."""
    trials: list[Trial] = field(default_factory=list)

    def __post_init__(self) -> None:
        for trial in self.trials:
            if not all(contains(self.space[path], value) for path, value in trial.values.items()):
                raise ValueError(f"trial {trial.number} has values outside the space")

    def write(self, path: Path) -> None:
        content = {"version": migrations.version_of("study"), **dataclasses.asdict(self)}
        with files.replacing(path) as partial:
            partial.write_text(json.dumps(content, indent=1) + "\n")

    @classmethod
    def read(cls, path: Path) -> "StudyRecord":
        try:
            content = json.loads(path.read_bytes())
            content = migrations.migrated(content, "study", content.pop("version"), path)
            content["trials"] = [Trial(**each) for each in content["trials"]]
            return cls(**content)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise FileError(f"{path} is not a whole record of a study ({error!r:.200}).") from None


class StudyFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.base = path / "stock.toml"
        """The configuration that trials vary."""
        self.record = path / STUDY_RECORD
        self.best = path / "best.toml"
        self.picture = path / "trials.png"

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        with locked(RunFolder(self.path)):
            if RunFolder(self.path).contents():
                raise BellmaxError(f"{self.path} holds a run. Choose another folder for the study.")
            if self.record.exists() and not resume:
                advice = f"Continue it with {how_to_resume(self.path)}, or choose another folder"
                raise BellmaxError(f"{self.path} already holds a study. {advice}.")
            for path in (self.base, self.record, self.best, self.picture):
                files.remove_partial_files(path)
            yield

"""What a study has found so far, and its file."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from bellmax.errors import FileError
from bellmax.storage import files, migrations
from bellmax.tuning.space import SearchSpace, TrialValues, contains

STOCK = 0
"""The number of the trial that changes nothing."""


@dataclass
class Trial:
    number: int
    values: TrialValues
    state: Literal["complete", "pruned", "failed"] = "complete"
    evaluations: list[tuple[int, float]] = field(default_factory=list)
    """Each one's number and score."""
    error: str | None = None
    repeats: dict[str, float | None] = field(default_factory=dict)
    """The score on each fresh seed, and None where that run failed."""

    @property
    def score(self) -> float:
        return self.evaluations[-1][1]


@dataclass
class StudyRecord:
    """Only trials that have ended. One that a kill cuts short is begun again."""

    space: SearchSpace
    wanted: int
    repeats: int
    seed_offset: int
    """Is added to every seed, so that studies with neighbouring seeds share none."""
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

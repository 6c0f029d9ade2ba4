"""Every path in a run's folder, and what can be read from it."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from bellmax.errors import BellmaxError, FileError, warn
from bellmax.settings.toml import read_toml
from bellmax.storage import files, migrations

Row = dict[str, float]
UNNAMED = "eval"
"""The name of an `Evaluate` that was given none."""
EVENTS = "events.out.tfevents.bellmax"
STUDY_RECORD = "study.json"


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        self.configuration = self.path / "config.toml"
        self.metrics = self.path / "metrics.jsonl"
        self.findings = self.path / "findings.json"
        self.estimate = self.path / "estimate.json"
        self.verdict = self.path / "verdict.json"
        self.last_policy = self.path / "last.policy"
        self.delivery = self.path / "delivery.json"
        self.delivered_policy = self.path / "delivered.policy"
        self.best_episode = self.path / "best-episode.json"
        self.lock = self.path / ".lock"
        self.checkpoints = self.path / "checkpoints"
        self.tensorboard = self.path / "tensorboard"
        self.exports = self.path / "exports"
        self.subfolders = self.checkpoints, self.tensorboard, self.exports
        self._files = (
            self.configuration,
            self.metrics,
            self.best_policy(),
            self.last_policy,
            self.findings,
            self.estimate,
            self.verdict,
            self.delivery,
            self.delivered_policy,
            self.best_episode,
        )

    @classmethod
    def around(cls, path: Path) -> "RunFolder":
        """Returns the folder at `path`, or the run folder that holds the policy file at `path`."""
        if path.is_dir():
            return cls(path)
        above = cls(path.parent.parent)
        return above if path.parent == above.exports else cls(path.parent)

    @property
    def origin(self) -> Path:
        """The folder in which this run would be shared: its own, or the parent folder if it is one of several seeds."""
        path = Path(os.path.abspath(self.path))  # noqa: PTH100 (it resolves ".." and no link)
        return path.parent if path.match("seed-*") else path

    @property
    def is_stored(self) -> bool:
        """Whether Bellmax has written a run, seeds or a study here. A project may have a `config.toml` of its own."""
        if not os.access(self.path, os.R_OK | os.X_OK):
            return False
        is_run = self.configuration.exists() and (self.metrics.exists() or self.has_progress)
        return is_run or bool(self.seeds()) or (self.path / STUDY_RECORD).exists()

    def best_policy(self, name: str = UNNAMED) -> Path:
        """Returns the path of the best policy found by the `Evaluate` of this name, which may be a glob pattern."""
        return self.path / ("best.policy" if name == UNNAMED else f"best-{name}.policy")

    def best_policies(self) -> list[Path]:
        return [path for path in (self.best_policy(), *sorted(self.path.glob("best-*.policy"))) if path.exists()]

    def opponent(self, name: str) -> Path:
        """Returns the path of the run's copy of the stored policy that it was given as an opponent under this name."""
        return self.path / f"opponent-{hashlib.sha256(name.encode()).hexdigest()[:12]}.policy"

    def checkpoint(self, steps: int) -> Path:
        return self.checkpoints / f"{steps:015d}.checkpoint"

    def export(self, steps: int, suffix: str) -> Path:
        return self.exports / f"{steps}.{suffix}"

    def next_earlier_best(self) -> Path:
        paths = (self.path / f"earlier-best-{number}.policy" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())

    def event_files(self) -> list[Path]:
        """Returns the event files in the order in which TensorBoard reads them."""
        return sorted(self.tensorboard.glob(f"{EVENTS}*"))

    def next_event_file(self) -> Path:
        numbers = [int(path.suffix[1:]) for path in self.event_files() if path.suffix[1:].isdecimal()]
        return self.tensorboard / f"{EVENTS}.{max(numbers, default=0) + 1:06d}"

    def of_seed(self, seed: int) -> "RunFolder":
        return RunFolder(self.path / f"seed-{seed}")

    def seeds(self) -> list["RunFolder"]:
        found = [run for run in map(RunFolder, self.path.glob("seed-*")) if run.configuration.exists()]
        return sorted(found, key=lambda run: (len(run.path.name), run.path.name))

    def runs(self) -> list["RunFolder"]:
        """Returns the runs that this folder stands for in a command: its own, or else that of each seed."""
        seeds = self.seeds()
        if seeds and self.configuration.exists() and self.metrics.exists():
            warn(f"{self.path} holds both a run and seeds. The run is used; for the seeds, move them to a new folder.")
            return [self]
        return seeds or [self]

    def contents(self) -> list[Path]:
        """Returns the files and subfolders that a run has written here."""
        return [path for path in (*self._files, *self.subfolders) if path.exists()]

    def patterns(self) -> list[Path]:
        """Returns glob patterns for all that a run writes. Anything else here may belong to another run or program."""
        return [*self._files, self.best_policy("*"), *(folder / "*" for folder in self.subfolders)]

    def saved_checkpoints(self) -> list[Path]:
        """Returns the paths of the checkpoints, oldest first."""
        return sorted(path for path in self.checkpoints.glob("*.checkpoint") if path.stem.isdigit())

    @property
    def has_progress(self) -> bool:
        """Whether a checkpoint or a policy exists. If not, a resumed run starts over, and may have other settings."""
        policies = (self.last_policy, *self.best_policies(), *self.exports.glob("*.policy"))
        return bool(self.saved_checkpoints()) or any(path.exists() for path in policies)

    def settings(self) -> dict[str, Any]:
        return read_table(self.configuration)

    def rows(self) -> list[Row]:
        """Returns the rows of the log, without a last line that a crash cut short."""
        if not self.metrics.is_file():
            return []
        lines = self.metrics.read_text(encoding="utf-8", errors="replace").split("\n")[:-1]
        try:
            return [json.loads(line) for line in lines if line.strip("\0 \r")]
        except ValueError as error:
            raise FileError(f"{self.metrics} has a line that is not JSON ({error}). Fix or remove it.") from None


def write_table(path: Path, table: Mapping[str, Any]) -> None:
    text = tomli_w.dumps({"version": migrations.version_of("configuration"), **table})
    with files.replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
    try:
        read_toml(path)
    except BellmaxError as error:
        warn(f"{error} So this run cannot be resumed. Move large arguments into a function that makes the environment.")


def read_table(path: Path) -> dict[str, Any]:
    return up_to_date(read_toml(path), path)


def up_to_date(content: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Migrates a configuration. One that states no version was written by hand, and is read as the current version."""
    table = dict(content)
    version = table.pop("version", migrations.version_of("configuration"))
    return migrations.migrated(table, "configuration", version, path)

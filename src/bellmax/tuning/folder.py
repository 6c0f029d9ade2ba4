"""Every path in a study's folder."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bellmax.errors import BellmaxError, shell_word
from bellmax.runs.writer import locked
from bellmax.storage.files import remove_partial_files
from bellmax.storage.folder import STUDY_RECORD, RunFolder


@dataclass(frozen=True)
class StudyFolder:
    path: Path

    @property
    def stock(self) -> Path:
        """The configuration that trials vary."""
        return self.path / "stock.toml"

    @property
    def record(self) -> Path:
        return self.path / STUDY_RECORD

    @property
    def best(self) -> Path:
        return self.path / "best.toml"

    @property
    def picture(self) -> Path:
        return self.path / "trials.png"

    @property
    def way_to_resume(self) -> str:
        return f"resume=True or `bellmax resume {shell_word(self.path)}`"

    @contextlib.contextmanager
    def opened(self, resume: bool) -> Iterator[None]:
        with locked(RunFolder(self.path)):
            if RunFolder(self.path).contents():
                raise BellmaxError(f"{self.path} holds a run. Choose another folder for the study.")
            if self.record.exists() and not resume:
                way_on = f"Continue it with {self.way_to_resume}, or choose another folder"
                raise BellmaxError(f"{self.path} already holds a study. {way_on}.")
            for path in (self.stock, self.record, self.best, self.picture):
                remove_partial_files(path)
            yield

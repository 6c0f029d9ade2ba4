"""The verdicts that a finished run keeps in its folder: its findings, and for a log its estimate."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bellmax.errors import FileError
from bellmax.evaluation.findings import Finding
from bellmax.storage import files, migrations
from bellmax.storage.folder import RunFolder
from bellmax.tables.cross_fitting import CrossFitted


def record_findings(folder: RunFolder, steps: int, found: Sequence[Finding]) -> None:
    _write(folder.findings, "verdict", {"steps": steps, "findings": [each._asdict() for each in found]})


def record_estimate(folder: RunFolder, steps: int, estimate: CrossFitted) -> None:
    _write(folder.estimate, "estimate", {"steps": steps, **estimate.to_json()})


def stored_estimate(folder: RunFolder, steps: float) -> CrossFitted | None:
    """Returns the run's estimate, if it has one of the policy that it had after these steps."""
    if not folder.estimate.exists():
        return None
    try:
        content = json.loads(folder.estimate.read_bytes())
        content = migrations.migrated(content, "estimate", content["version"], folder.estimate)
        return CrossFitted.from_json(content) if content["steps"] == steps else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise FileError(f"{folder.estimate} is damaged ({error!r:.200}). Remove it, and resume the run.") from None


def _write(path: Path, kind: str, content: dict[str, Any]) -> None:
    with files.replacing(path) as partial:
        partial.write_text(json.dumps({"version": migrations.version_of(kind), **content}, indent=2) + "\n")

"""A run's findings: what they are drawn from, and how its folder records them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bellmax.data.specs import EnvSpec
from bellmax.diagnosis.evidence import Evidence, Scores
from bellmax.diagnosis.findings import Finding
from bellmax.storage import files, migrations
from bellmax.storage.folder import Row, RunFolder


def evidence_of(
    rows: Sequence[Row],
    table: Mapping[str, Any],
    spec: EnvSpec | None,
    arrays: Mapping[str, np.ndarray] | None,
    folder: RunFolder | None,
    played: Scores | None = None,
) -> Evidence:
    """`table` is the run's configuration, and `arrays` are its last policy's."""
    own_agent = table["agent"] if isinstance(table["agent"], Mapping) else {}
    best = " or ".join(map(str, folder.best_policies())) if folder else None
    return Evidence(rows, {**table, **own_agent}, spec, arrays, played, best)


def record(folder: RunFolder, steps: int, found: Sequence[Finding]) -> None:
    content = {
        "version": migrations.version_of("verdict"),
        "steps": steps,
        "findings": [each._asdict() for each in found],
    }
    with files.replacing(folder.findings) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")

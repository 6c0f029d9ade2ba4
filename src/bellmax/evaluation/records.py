"""What a finished run keeps in its folder about its policy: its findings, its verdict, and for a log its estimate."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from bellmax.data.specs import EnvSpec
from bellmax.errors import BellmaxError, FileError
from bellmax.evaluation.delivery import DeliveryRecord
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import Finding
from bellmax.evaluation.verdict import Verdict
from bellmax.networks.rules import ModelSpec, Rules
from bellmax.policies.storage import POLICY
from bellmax.settings.schema import from_table
from bellmax.storage import files, migrations
from bellmax.storage.folder import RunFolder
from bellmax.tables.cross_fitting import CrossFitted

Stored = TypeVar("Stored")


def record_findings(folder: RunFolder, steps: int, found: Sequence[Finding]) -> None:
    write_record(folder.findings, "findings", {"steps": steps, "findings": [each._asdict() for each in found]})


def record_estimate(folder: RunFolder, steps: int, estimate: CrossFitted) -> None:
    write_record(folder.estimate, "estimate", {"steps": steps, **estimate.to_json()})


def record_verdict(folder: RunFolder, steps: int, verdict: Verdict) -> None:
    """Stores the verdict. One of step 0 holds only the baseline's first episodes."""
    write_record(folder.verdict, "verdict", {"steps": steps, **verdict.to_json()})


def record_delivery(folder: RunFolder, steps: int, delivery: DeliveryRecord) -> None:
    write_record(folder.delivery, "delivery", {"steps": steps, **delivery.to_json()})


def stored_delivery(folder: RunFolder, steps: float) -> DeliveryRecord | None:
    """Returns the choice of a policy that the run made after these steps, if it made one."""
    return read_record(folder.delivery, "delivery", steps, DeliveryRecord.from_json)


def stored_estimate(folder: RunFolder, steps: float) -> CrossFitted | None:
    """Returns the run's estimate, if it has one of the policy that it had after these steps."""
    return read_record(folder.estimate, "estimate", steps, CrossFitted.from_json)


def stored_verdict(folder: RunFolder, steps: float | None) -> Verdict:
    """Returns the verdict on the policy after these steps, or an empty one. With None, the steps do not matter."""
    return read_record(folder.verdict, "verdict", steps, Verdict.from_json) or Verdict()


def stored_evidence(folder: RunFolder) -> Evidence:
    """Returns all that a run's folder shows about it, without building its policy."""
    if not folder.configuration.exists() or not (rows := folder.rows()):
        raise BellmaxError(f"{folder.path} is not the folder of a run that has logged anything.")
    spec = arrays = None
    if folder.last_policy.exists():
        content = POLICY.read(folder.last_policy)
        spec = ModelSpec.ruled_by(from_table(Rules, content["rules"]), EnvSpec.from_json(content["spec"])).inputs
        arrays = content["weights"]
    steps = rows[-1]["steps"]
    verdict, estimate = stored_verdict(folder, steps), stored_estimate(folder, steps)
    return Evidence(rows, folder.settings(), spec, arrays, folder, verdict, estimate, stored_delivery(folder, steps))


def read_record(path: Path, kind: str, steps: float | None, from_json: Callable[[Any], Stored]) -> Stored | None:
    if not path.exists():
        return None
    try:
        content = json.loads(path.read_bytes())
        content = migrations.migrated(content, kind, content["version"], path)
        return from_json(content) if steps in (None, content["steps"]) else None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise FileError(f"{path} is damaged ({error!r:.200}). Remove it, and resume the run.") from None


def write_record(path: Path, kind: str, content: dict[str, Any]) -> None:
    with files.replacing(path) as partial:
        partial.write_text(json.dumps({"version": migrations.version_of(kind), **content}, indent=2) + "\n")

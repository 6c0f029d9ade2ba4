"""Rounds summed up into rows, and rows written as JSON Lines and for TensorBoard."""

import collections
import json
import math
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.drivers.base import Round
from bellmax.errors import FileError
from bellmax.runs.folder import METRICS
from bellmax.storage import files

Row = dict[str, float]
RECENT_EPISODES = 20


class Meter:
    """Means over the episodes and updates since the last row."""

    def __init__(self) -> None:
        self._sums: dict[str, list[float]] = {}
        self._counts: Row = {"episodes": 0, "updates": 0}
        self.latest: Row = {}
        """The newest value of every metric."""
        self.recent_returns = collections.deque[float](maxlen=RECENT_EPISODES)
        self.start(0)

    def start(self, steps: int) -> None:
        self._since = (steps, time.perf_counter())

    def add(self, outcome: Round) -> None:
        samples, metrics = outcome.samples, dict(outcome.metrics)
        updates = metrics.pop("updates")
        self._counts["updates"] += int(updates)
        self._counts["episodes"] += len(samples.get("return", ()))
        self.recent_returns.extend(samples.get("return", ())[-RECENT_EPISODES:])
        for name, values in samples.items():
            if len(values):
                given = values[~np.isnan(values)]
                self._include(name, float(given.sum()), len(given))
        if "regret" in samples:
            self._counts["total_regret"] = self._counts.get("total_regret", 0) + float(np.nansum(samples["regret"]))
        for name, value in metrics.items():
            self._include(name, value * updates, updates)

    def _include(self, name: str, total: float, count: float) -> None:
        sums = self._sums.setdefault(name, [0.0, 0.0])
        sums[0] += total
        sums[1] += count

    def take_row(self, steps: int, extra: Row) -> Row:
        rate = (steps - self._since[0]) / (time.perf_counter() - self._since[1])
        means = {name: total / count for name, (total, count) in self._sums.items() if count}
        place = {"steps": steps, "time": time.time()}
        row = {**place, **self._counts, **means, "steps_per_second": rate, **extra} | place
        row = {name: value for name, value in row.items() if math.isfinite(value)}  # JSON has no NaN.
        self._sums, self.latest = {}, self.latest | row
        self.start(steps)
        return row

    def _snapshot(self) -> dict[str, Any]:
        return {"sums": self._sums, "counts": self._counts, "latest": self.latest}

    def _restore(self, snapshot: dict[str, Any]) -> None:
        self._sums, self._counts, self.latest = snapshot["sums"], snapshot["counts"], snapshot["latest"]


def read_rows(folder: Path) -> list[Row]:
    """The rows of a run's log, without a last line that a crash cut short."""
    path = folder / METRICS
    lines = path.read_text(encoding="utf-8", errors="replace").split("\n")[:-1] if path.exists() else []
    try:
        return [json.loads(line) for line in lines if line.strip("\0 \r")]
    except ValueError as error:
        raise FileError(f"{path} has a line that is not JSON ({error}). Mend or remove it.") from None


class Log:
    """Opens a run's log as it stood at `steps`: later rows are about to be made again."""

    def __init__(self, folder: Path, steps: int) -> None:
        rows = [row for row in read_rows(folder) if row["steps"] <= steps]
        self._paths = (folder / METRICS, folder / "tensorboard" / "events.out.tfevents.bellmax")
        for path, content in zip(self._paths, _encode(rows), strict=True):
            with files.replacing(path) as partial:
                partial.write_bytes(content)

    def write(self, row: Row) -> None:
        self._append(_encode([row]), sync=False)

    def sync(self) -> None:
        self._append((b"", b""), sync=True)

    def _append(self, contents: tuple[bytes, bytes], sync: bool) -> None:
        for path, content in zip(self._paths, contents, strict=True):
            try:
                with path.open("ab") as file:
                    file.write(content)
                    if sync:
                        os.fsync(file.fileno())
            except OSError as error:
                raise FileError(f"Cannot write {path}: {error.strerror}. The run can be resumed.") from None


def _encode(rows: list[Row]) -> tuple[bytes, bytes]:
    """The rows as JSON Lines and as TensorBoard records. Its own writer would buffer them in a thread."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    lines, records = [], []
    for row in rows:
        lines.append(json.dumps(row) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name not in ("steps", "time")]
        event = Event(wall_time=row["time"], step=int(row["steps"]), summary={"value": values}).SerializeToString()
        for part in (len(event).to_bytes(8, "little"), event):
            records += [part, masked_crc32c(part).to_bytes(4, "little")]
    return "".join(lines).encode(), b"".join(records)

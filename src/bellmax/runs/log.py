"""A run's rows as JSON Lines and for TensorBoard."""

import json
import os

from bellmax.errors import FileError
from bellmax.runs.folder import Row, RunFolder
from bellmax.storage import files


class Log:
    """Opens a run's log as it stood at `steps`: later rows are about to be made again."""

    def __init__(self, folder: RunFolder, steps: int) -> None:
        rows = [row for row in folder.rows() if row["steps"] <= steps]
        self._paths = (folder.metrics, folder.events)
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

    lines = []
    records = []
    for row in rows:
        lines.append(json.dumps(row) + "\n")
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name not in ("steps", "time")]
        event = Event(wall_time=row["time"], step=int(row["steps"]), summary={"value": values}).SerializeToString()
        for part in (len(event).to_bytes(8, "little"), event):
            records += [part, masked_crc32c(part).to_bytes(4, "little")]
    return "".join(lines).encode(), b"".join(records)

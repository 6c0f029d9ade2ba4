"""Writes a run's rows of metrics as JSON Lines and as TensorBoard events."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from bellmax.errors import FileError
from bellmax.storage import files
from bellmax.storage.folder import Row, RunFolder


class MetricsLog:
    """Opens a run's log as it was at `steps`, when it held `rows`. Any later rows are about to be logged again.

    Programs that follow a file would not notice if it were replaced. So the JSON file is truncated in place, and
    each start adds an event file, which tells TensorBoard to forget the later steps.
    """

    def __init__(self, folder: RunFolder, rows: list[Row], steps: int) -> None:
        self._lines = folder.metrics
        self._events = folder.next_event_file()
        self._keep_lines(b"".join(map(_line, rows)))
        opening = _record(wall_time=time.time(), file_version="brain.Event:2")
        if folder.event_files():
            # It is written twice, since TensorBoard takes the first start that it sees as the start of the whole run.
            opening += 2 * _record(wall_time=time.time(), step=steps + 1, session_log={"status": "START"})
        else:
            opening += b"".join(map(_event, rows))
        with _appending(self._events, "xb") as file:
            file.write(opening)

    def _keep_lines(self, kept: bytes) -> None:
        if self._lines.is_file() and not files.is_link(self._lines):
            with _appending(self._lines) as file:
                if self._lines.read_bytes().startswith(kept):
                    file.truncate(len(kept))
                    return
        with files.replacing(self._lines) as partial:  # It is new, a link or edited, or a power cut left a hole.
            partial.write_bytes(kept)

    def write(self, row: Row) -> None:
        for path, content in ((self._lines, _line(row)), (self._events, _event(row))):
            with _appending(path) as file:
                file.write(content)

    def sync(self) -> None:
        for path in (self._lines, self._events):
            with _appending(path) as file:
                os.fsync(file.fileno())


@contextlib.contextmanager
def _appending(path: Path, mode: str = "ab") -> Iterator[IO[bytes]]:
    try:
        path.parent.mkdir(exist_ok=True)
        with files.retrying(lambda: path.open(mode)) as file:
            yield file
    except OSError as error:
        raise FileError(f"Cannot write {path}: {error.strerror}. The run can be resumed.") from None


def _line(row: Row) -> bytes:
    return f"{json.dumps(row)}\n".encode()


def _event(row: Row) -> bytes:
    values = [{"tag": name, "simple_value": value} for name, value in row.items() if name not in ("steps", "time")]
    return _record(wall_time=row["time"], step=int(row["steps"]), summary={"value": values})


def _record(**fields: Any) -> bytes:
    """Encodes one TensorBoard event. TensorBoard's own writer would buffer it in a thread."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    event = Event(**fields).SerializeToString()
    parts = (len(event).to_bytes(8, "little"), event)
    return b"".join(part + masked_crc32c(part).to_bytes(4, "little") for part in parts)

"""Checksummed files that hold data only: safetensors, with a JSON document in the header."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bellmax.errors import FileError
from bellmax.storage import migrations
from bellmax.storage.files import PathLike, replacing, retrying

MAX_HEADER_BYTES = 2**26
LONG_LIST = 16
"""Longer lists of numbers, such as a bound for each element of an array, are tensors and not part of the header."""


@dataclass(frozen=True)
class Format:
    """A kind of file. Its content is any nest of dicts, lists, JSON values and arrays."""

    kind: str
    max_bytes: float = float("inf")

    def write(self, path: PathLike, content: dict[str, Any]) -> None:
        document, arrays, _ = self._layout(path, content)
        version = migrations.version_of(self.kind)
        header = {"format": f"bellmax {self.kind}", "version": str(version), "content": document}
        with replacing(path) as partial:
            safetensors.numpy.save_file(arrays, partial, header | {"sha256": _checksum(document, arrays)})
            _sort_header(partial)

    def size_of(self, path: PathLike, content: dict[str, Any]) -> int:
        """Returns roughly the bytes that `write` would take. It refuses the same content, and writes nothing."""
        return self._layout(path, content)[2]

    def _layout(self, path: PathLike, content: dict[str, Any]) -> tuple[str, dict[str, np.ndarray], int]:
        arrays: dict[str, np.ndarray] = {}
        try:
            document = json.dumps(_take_arrays(content, "", arrays))
            safetensors.numpy.save({array.dtype.name: np.empty(0, array.dtype) for array in arrays.values()})
        except (TypeError, safetensors.SafetensorError) as error:
            raise FileError(f"Cannot write {path}: a {self.kind} holds only numbers and text ({error}).") from None
        header = _header_bytes(document, arrays)
        size = header + sum(array.nbytes for array in arrays.values())
        for what, found, limit in (("its header", header, MAX_HEADER_BYTES), ("it", size, self.max_bytes)):
            if found > limit:
                raise FileError(f"Cannot write {path}: {what} would have {found:,} bytes, and the limit is {limit:,}.")
        return document, arrays, size

    def read(self, path: PathLike) -> dict[str, Any]:
        """Returns the content, migrated to the current version. The file is not changed."""
        path = Path(path).expanduser()
        try:
            self._check_size(path)
            with safetensors.safe_open(path, "numpy") as file:
                header = file.metadata() or {}
                if header.get("format") != f"bellmax {self.kind}":
                    raise FileError(f"{path} is not a Bellmax {self.kind}: its format is {header.get('format')!r:.80}.")
                version = int(header["version"])
                migrations.require_readable(self.kind, version, path)
                arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
            if _checksum(header["content"], arrays) != header["sha256"]:
                raise FileError(f"{path} is damaged: its checksum does not match.")
            content = dict(_put_arrays(json.loads(header["content"]), arrays))
        except OSError as error:
            raise FileError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (safetensors.SafetensorError, KeyError, ValueError, TypeError, RecursionError) as error:
            raise FileError(f"{path} is cut short, damaged or not a Bellmax {self.kind} ({error}).") from None
        return migrations.migrated(content, self.kind, version, path)

    def peek(self, path: PathLike, suffix: str) -> tuple[str | None, dict[str, np.ndarray]]:
        """Returns a file's checksum and the arrays whose names end in `suffix`, or nothing if it cannot be read."""
        try:
            with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
                names = [name for name in file.keys() if name.endswith(suffix)]  # noqa: SIM118 (not a dict)
                return (file.metadata() or {}).get("sha256"), {name: file.get_tensor(name) for name in names}
        except (OSError, safetensors.SafetensorError):
            return None, {}

    def _check_size(self, path: Path) -> None:
        size = path.stat().st_size
        if not path.is_file():
            raise FileError(f"{path} is not a file, so it is not a Bellmax {self.kind}.")
        if size > self.max_bytes:
            raise FileError(f"{path} has {size:,} bytes, and a {self.kind} has at most {self.max_bytes:,}.")
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8).ljust(8, b"\xff"), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise FileError(
                f"{path} is not a Bellmax {self.kind}: it has no header of up to {MAX_HEADER_BYTES:,} bytes."
            )


def _header_bytes(document: str, arrays: dict[str, np.ndarray]) -> int:
    """Returns an upper bound. The constants cover the other metadata, and each tensor's keys, dtype and offsets."""
    entries = json.dumps([[name, array.shape] for name, array in arrays.items()])
    return len(json.dumps(document)) + 256 + len(entries) + 80 * len(arrays)


def _sort_header(path: Path) -> None:
    """Sorts the header's keys, which safetensors writes in random order, so that equal content gives equal bytes."""
    with retrying(lambda: path.open("rb+")) as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.dumps(json.loads(file.read(length)), sort_keys=True, separators=(",", ":"), ensure_ascii=False)
        if len(header.encode()) <= length:
            file.seek(8)
            file.write(header.encode().ljust(length))


def _checksum(document: str, arrays: dict[str, np.ndarray]) -> str:
    digest = hashlib.sha256(document.encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {list(array.shape)}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _take_arrays(node: Any, path: str, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, np.ndarray):
        arrays[path[1:]] = np.asarray(node, order="C")  # safetensors writes the memory as it lies
        return {"$array": path[1:]}
    if isinstance(node, dict):
        return {key: _take_arrays(part, f"{path}/{key}", arrays) for key, part in node.items()}
    if isinstance(node, list | tuple):
        if len(node) > LONG_LIST and (array := _list_as_array(node)) is not None:
            arrays[path[1:]] = array
            return {"$list": path[1:]}
        return [_take_arrays(part, f"{path}/{index}", arrays) for index, part in enumerate(node)]
    return node.item() if isinstance(node, np.generic) else node


def _list_as_array(values: Sequence[Any]) -> np.ndarray | None:
    """Returns the list as an array, or None if that would not give back the same list. NaN stands for None."""
    kinds = set(map(type, values))
    if kinds <= {float, type(None)}:
        array = np.array(values, np.float64)
        return array if np.isnan(array).sum() == values.count(None) else None
    if kinds == {bool} or (kinds == {int} and min(values) >= -(2**63) and max(values) < 2**63):
        return np.array(values)
    return None


def _put_arrays(node: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(node, dict) and "$list" in node:
        return [None if math.isnan(value) else value for value in arrays[node["$list"]].tolist()]
    if isinstance(node, dict):
        return arrays[node["$array"]] if "$array" in node else {k: _put_arrays(v, arrays) for k, v in node.items()}
    return [_put_arrays(part, arrays) for part in node] if isinstance(node, list) else node

"""Configuration files: a run's settings as a table, with a version."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from bellmax.errors import BellmaxError, warn
from bellmax.settings.toml import read_toml
from bellmax.storage import files, migrations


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
    """A file that states no version was written by hand, and means today's settings."""
    table = dict(content)
    version = table.pop("version", migrations.version_of("configuration"))
    return migrations.migrated(table, "configuration", version, path)

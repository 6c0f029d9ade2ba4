"""Prints the lowest version that pyproject.toml allows of each dependency, as constraints for pip."""

import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
for requirement in project["dependencies"]:
    if ">=" in requirement:
        print(requirement.replace(">=", "==", 1))

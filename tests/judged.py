"""Short runs on the tank, for the tests of verdicts."""

import json
from pathlib import Path

from helpers import SMALL
from plants import Tank

import bellmax as bx

QUICK = {"network": SMALL, "rollout_steps": 16, "learning_rate": 0.01, "epochs": 2}
SLOW = QUICK | {"learning_rate": 1e-7}


def train(env=Tank, steps=2_000, settings=QUICK, **options):
    return bx.train(bx.PPO(**settings), env, steps=steps, **options)


def names_found(folder="run"):
    return [each["name"] for each in json.loads(Path(folder, "findings.json").read_text())["findings"]]

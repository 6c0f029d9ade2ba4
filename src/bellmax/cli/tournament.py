"""`bellmax eval` with several policies plays a tournament."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bellmax.cli import stored
from bellmax.cli.streams import stdout_reserved
from bellmax.envs.make import opened
from bellmax.envs.rules import RANDOM
from bellmax.errors import BellmaxError
from bellmax.evaluation.scores import DEFAULT_NUM_ENVS, evaluate
from bellmax.games import outcomes
from bellmax.games.batch import Games


def report_tournament(paths: Sequence[Path], env_flags: dict[str, Any], options: dict[str, Any]) -> None:
    """Plays each policy against each other one and against random play, and prints their ratings."""
    if "opponent" in options:
        raise BellmaxError("In a tournament the policies are each other's opponents. Leave out --opponent.")
    as_json = options.pop("json")
    names = [*map(str, paths), RANDOM]
    with stdout_reserved():
        shares = _shares_of_points(paths, env_flags, options)
    rated = outcomes.ratings(shares * options["episodes"])
    if as_json:
        print(json.dumps({"players": names, "ratings": rated.tolist(), "points": shares.tolist()}), flush=True)
        return
    order = np.argsort(-rated, kind="stable")
    width = max(map(len, names))
    print(f"Share of the points in {options['episodes']} games for each pair, with the seats taken in turn:")
    print(f"{'':{width + 4}}Rating" + "".join(f"{place:>6}" for place in range(1, len(names) + 1)))
    for place, row in enumerate(order, 1):
        cells = "".join(f"{'-' if row == column else format(shares[row, column], '.0%'):>6}" for column in order)
        print(f"{place:>2}. {names[row]:{width}}{rated[row]:>6.0f}{cells}")
    if not options["sampled"]:
        print("In a deterministic game, greedy policies repeat the same few games. --sampled varies them.")


def _shares_of_points(paths: Sequence[Path], env_flags: dict[str, Any], options: dict[str, Any]) -> np.ndarray:
    policies = [stored.player(str(path), options["sampled"], env_flags) for path in paths]
    run = next((path for path in paths if not stored.is_rule(str(path))), None)
    game = stored.environment(run, {"opponent": None, "seats": (), **env_flags})
    play = {name: options.get(name) for name in ("episodes", "seed", "max_episode_steps")}
    shares = np.zeros((len(paths) + 1,) * 2)
    with opened(game, options.get("num_envs"), options["workers"], DEFAULT_NUM_ENVS) as games:
        if not isinstance(games, Games):
            raise BellmaxError(f"{game.name} is no game, so policies cannot meet in it. Use `bellmax compare`.")
        for (one, policy), (other, opponent) in itertools.combinations(enumerate([*policies, RANDOM]), 2):
            seats = evaluate(policy, games, opponent=opponent, **play).outcomes  # type: ignore[arg-type]
            shares[one, other] = np.mean([seat["wins"] + seat["draws"] / 2 for seat in seats.values()])
            shares[other, one] = 1 - shares[one, other]
    return shares

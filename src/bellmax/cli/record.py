"""`bellmax record` films a policy or a rule playing, or saves its episodes as a table."""

import contextlib
import dataclasses
import math
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from bellmax import features
from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import player_of
from bellmax.cli import stored
from bellmax.cli.flags import Parser
from bellmax.envs.adapters.interfaces import interface_of
from bellmax.envs.make import make_envs
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, EnvError, import_extra
from bellmax.evaluation.scores import DEFAULT_SEED, Playing, evaluate
from bellmax.evaluation.traces import WIDEST_ARRAY, traces_of, write_csv
from bellmax.games.batch import SELF, Games
from bellmax.games.pettingzoo import Game
from bellmax.storage import files
from bellmax.storage.folder import RunFolder

GIF_RATE = 25
"""The most frames a second in a GIF. Viewers slow down a faster one, so frames are left out instead."""
FILMED_STEPS = 1000
SMALLEST_SIDE = 240
ENDING_SECONDS = 0.5


def main(arguments: Sequence[str]) -> None:
    parser = Parser(
        "record", "Films a policy or a rule playing, or saves its steps as a CSV file.", usage="%(prog)s RUN [flags]"
    )
    parser.add_argument("run", metavar="RUN", type=Path, help="a run folder, a policy file, module:function or random")
    words = ".gif or .mp4 for a film, or .csv for the observations, actions and rewards (default: play.gif)"
    parser.add_argument("--out", type=Path, default="play.gif", metavar="FILE", help=words)
    parser.add_number("--episodes", default=1)
    parser.add_number("--seed", default=DEFAULT_SEED)
    parser.add_number("--max-episode-steps", f"cuts longer episodes (default: {FILMED_STEPS} in a film)")
    stored.add_sampling(parser)
    stored.add_environment(parser)
    flags = parser.read(arguments)
    run = RunFolder(flags.pop("run")).runs()[0].path
    out = flags.pop("out")
    if out.suffix not in (".gif", ".mp4", ".csv"):
        parser.error("--out must end in .gif, .mp4 or .csv")
    if sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    env_flags = stored.env_flags(flags)
    policy = stored.player(str(run), flags.pop("sampled"), env_flags)
    source = stored.environment(None if isinstance(policy, str) else run, env_flags)
    if out.suffix != ".csv":
        flags.setdefault("max_episode_steps", FILMED_STEPS)
    if "opponent" not in flags:
        flags["opponent"] = _default_opponent(policy, source, flags.get("max_episode_steps"))
    mean = (_tabulate if out.suffix == ".csv" else _film)(policy, source, out, flags)
    print(f"Wrote {out} from {run}: mean return {mean:,.5g}")


def _tabulate(policy: Any, source: Env, out: Path, options: dict[str, Any]) -> float:
    playing, player = Playing(**options), player_of(policy)
    limit = playing.max_episode_steps or MAX_EPISODE_STEPS
    with dataclasses.replace(playing, episodes=1).opened(source) as envs:
        numbers = range(playing.episodes)
        episodes = [traces_of(player, envs, playing.seed, number, limit, playing.opponent) for number in numbers]
        write_csv(out, envs.spec, episodes, envs.seats)
    for leaf in (each for each in envs.spec.observation.leaves if each.size > WIDEST_ARRAY):
        print(f"{leaf.name} is left out, because it has more than {WIDEST_ARRAY:,} numbers.")
    return float(np.mean([trace.reward.sum(dtype=float) for traces in episodes for trace in traces]))


def _film(policy: Any, source: Env, out: Path, flags: dict[str, Any]) -> float:
    imageio = import_extra("imageio.v2", "plot")
    warnings.filterwarnings("ignore", "os.fork")  # JAX's warning; the fork runs ffmpeg at once.
    with contextlib.closing(_rendering(source)) as env, files.replacing(out) as partial:
        rate = getattr(env, "metadata", {}).get("render_fps") or GIF_RATE
        if out.suffix == ".gif":
            stride = math.ceil(rate / GIF_RATE)
            timing = {"duration": 1000 * stride / rate, "loop": 0}
        else:
            stride = 1
            timing = {"fps": rate, "macro_block_size": 2}
        with imageio.get_writer(partial, **timing) as writer:
            camera = Camera(env, writer.append_data, stride, hold=math.ceil(ENDING_SECONDS * rate / stride))
            filmed = FilmedGame(env, camera) if interface_of(env) in features.ADAPTERS else Filmed(env, camera)
            returns = evaluate(policy, Env(filmed, **source.declarations._asdict()), **flags).returns
    return float(returns.mean())


def _default_opponent(policy: Any, source: Env, limit: int | None) -> Any:
    """Finds the default opponent before filming starts, since that takes some games which must not be filmed."""
    with make_envs(source) as envs:
        if not isinstance(envs, Games):
            return None
        evaluate(policy, envs, max_episode_steps=limit)
        return envs.default_opponent or SELF


def _rendering(source: Env) -> Any:
    try:
        env = dataclasses.replace(source, args={"render_mode": "rgb_array", **source.args}).builder()()
    except (EnvError, TypeError):  # Not every environment takes the argument.
        env = source.builder()()
    if not isinstance(env, gymnasium.Env | Game):
        raise BellmaxError(
            f"{source.name} cannot draw itself. Name one of Gymnasium or PettingZoo with the same spaces: --env ID."
        )
    return env.original if isinstance(env, Game) else env


class Camera:
    """Keeps one frame in every `stride`, and repeats the last frame of an episode `hold` times."""

    def __init__(self, env: Any, keep: Callable[[np.ndarray], None], stride: int, hold: int) -> None:
        self._env = env
        self._keep = keep
        self._stride = stride
        self._hold = hold
        self._count = 0

    def before_step(self) -> None:
        if self._count % self._stride == 0:
            self._keep(self._frame())
        self._count += 1

    def at_end(self) -> None:
        for frame in [self._frame()] * self._hold:
            self._keep(frame)

    def _frame(self) -> np.ndarray:
        try:
            frame = np.asarray(self._env.render())
        except NotImplementedError:
            frame = np.asarray(None)
        if frame.ndim != 3:
            raise BellmaxError('To be filmed, render() must return an RGB array when render_mode is "rgb_array".')
        zoom = max(SMALLEST_SIDE // min(frame.shape[:2]), 1)
        frame = frame * 255 if frame.dtype.kind == "f" else frame
        frame = frame.astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1)
        return np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")  # Video needs even sides.


class Filmed(gymnasium.Wrapper):
    def __init__(self, env: gymnasium.Env, camera: Camera) -> None:
        super().__init__(env)
        self._camera = camera

    def step(self, action: Any) -> Any:
        self._camera.before_step()
        result = super().step(action)
        if result[2] or result[3]:
            self._camera.at_end()
        return result


class FilmedGame:
    def __init__(self, game: Any, camera: Camera) -> None:
        self.original = game
        self._camera = camera

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """The game's own class, from which Bellmax recognizes its interface."""
        return type(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def step(self, action: Any) -> Any:
        if action is not None:  # A finished player's step shows nothing new.
            self._camera.before_step()
        result = self.original.step(action)
        if not self.original.agents:
            self._camera.at_end()
        return result

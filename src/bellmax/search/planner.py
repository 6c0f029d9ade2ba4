"""`Search`, which goes wherever a rule does and looks ahead before each decision."""

from collections.abc import Callable
from typing import Any

import jax

from bellmax.acting.rules import player_of
from bellmax.data.masks import Warn
from bellmax.envs.adapters.interfaces import interface_of
from bellmax.envs.base import Envs
from bellmax.envs.rules import Place, Planner, Question, Rule, View
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, WarnOnce
from bellmax.search.deciding import Decider, History, SearchSettings
from bellmax.search.python import REPLAY, Copy
from bellmax.search.sharing import leaving_undisturbed
from bellmax.search.sources import Simulation, private_source
from bellmax.settings import Count, checked

DEFAULT_STEPS = 200
MAY_BE_HIDDEN = (
    "A copy of the environment holds all of its state, so a search in it would cheat wherever the observation hides "
    "something, such as cards or future demand. If it hides nothing but the random generator, give Search "
    "fully_observed=True. Otherwise give it a function for redraw= that draws the hidden part anew."
)


class Search(Planner):
    """Looks ahead in copies of the live environment before each decision. It goes wherever a rule does.

    Args:
        policy: What guides the search: a policy, its file or run, a rule, "module:function" or "random".
        steps: The simulator steps for each decision, replays included.
        fully_observed: Your word that the observation hides nothing of the state but the random generators.
        redraw: In place of that word, a function `redraw(env, rng)` that draws the hidden part of an unwrapped copy
            anew, in place. For a compiled environment, `redraw(state, key)` returns the new state.
        horizon: The most steps in a rollout. The default grows with `steps`.
        copy: A function that returns a copy of the unwrapped environment, or "replay" to replay each episode from its
            seed. By default the environment's attributes are copied, and if a check shows that to fail, it is replayed.
    """

    def __init__(
        self,
        policy: Any,
        *,
        steps: int = DEFAULT_STEPS,
        fully_observed: bool = False,
        redraw: Callable[..., Any] | None = None,
        horizon: int | None = None,
        copy: Copy = None,
    ) -> None:
        if redraw is not None and not callable(redraw):
            raise BellmaxError(f"redraw must be a function, but is {redraw!r:.80}.")
        self._settings = SearchSettings(
            guide_of(policy),
            checked(steps, Count, "steps"),
            checked(horizon, Count | None, "horizon"),
            checked_copy(copy),
            redraw,
        )
        self._is_fair = checked(fully_observed, bool, "fully_observed") or redraw is not None
        self._live: tuple[Any, Decider] | None = None
        self._histories: dict[int, History] = {}
        self._warn_once = WarnOnce()

    def __call__(self, observation: Any, *, env: Any, info: Any = None, state: Any = None) -> Any:
        """Returns the action for your own live environment, which it neither steps nor changes.

        Args:
            observation: The last observation. In a game it is that of the player to move.
            env: The environment, or an `Env` around it that declares its sets, choices or limits.
            info: The last info, if it holds the mask or the rule reads it.
            state: For a compiled environment or a game of pgx, its state.
        """
        source = Env.of(env)
        live = source.make
        if (interface_of(live) == "compiled") != (state is not None):
            raise BellmaxError("Give Search the live environment as env=, and for a compiled one also its state=.")
        if self._live is None or self._live[0] is not live:
            self._live = live, self._decider_for(source)
            self.reset()
        decider = self._live[1]
        is_game = decider.simulator.seats and state is None
        seat = decider.simulator.seats.index(str(live.agent_selection)) if is_game else 0
        history = self._histories.setdefault(seat, History())
        return decider.decide(history, live if state is None else state, observation, info or {}, seat)

    def reset(self) -> None:
        """Forgets the last episode. Call it whenever you reset your environment."""
        self._histories = {}

    def _decider_for(self, source: Env) -> Decider:
        self._require_fairness()
        live, player = source.make, self._settings.player
        if interface_of(live) not in ("gymnasium", "turn-based", "compiled") or source.wrappers:
            raise BellmaxError(
                "Search is called on a live environment of Gymnasium, a turn-based game of PettingZoo, or a compiled "
                f"environment, with any wrappers already around it. It was given {live!r:.80}. Write a Gymnasium "
                "class around any other."
            )
        with leaving_undisturbed(live, self._warn_once):
            simulation = Simulation.probed(private_source(source, player, self._settings.copy))
        return Decider(self._settings, simulation, None if simulation.compiled else live, None, self._warn_once)

    def _require_fairness(self) -> None:
        if not self._is_fair:
            raise BellmaxError(MAY_BE_HIDDEN)

    def answering(self, envs: Envs) -> "Answering":
        self._require_fairness()
        return Answering(self._settings, envs)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_live": None, "_histories": {}}

    def __repr__(self) -> str:
        player = self._settings.player
        return f"Search({player.name if isinstance(player, Rule) else 'policy'}, steps={self._settings.steps})"


class Answering:
    """Decides for a batch of environments, in the process in which they lie."""

    def __init__(self, settings: SearchSettings, envs: Envs) -> None:
        self._settings, self._simulation = settings, Simulation.of(envs)
        self._live = self._simulation.compiled
        if self._live:  # Its steps must also report the costs that only the policy declares.
            source = private_source(envs, settings.player, None)
            self._simulation = self._simulation if source == envs.source else Simulation.probed(source)
        self._build = envs.source.builder() if envs.source.is_factory else None
        self._decider: Decider | None = None
        self._histories: dict[Place, History] = {}

    def __call__(self, place: Place, view: View, question: Question, warn: Warn) -> Any:
        seat, index = place
        self._decider = self._decider or Decider(self._settings, self._simulation, view.env, self._build, warn)
        if question.is_first or place not in self._histories:
            self._histories[place] = History()
        live = jax.tree.map(lambda leaf: leaf[index], self._live.state.members) if self._live else view.env
        return self._decider.decide(self._histories[place], live, view.observation, view.info, seat)


def guide_of(policy: Any) -> Any:
    player = player_of(policy, "The policy that guides a search")
    if isinstance(player, Rule) and player.planner:
        raise BellmaxError("A search is guided by a policy or a rule, and not by another Search.")
    return player


def checked_copy(copy: Any) -> Copy:
    if copy is not None and not callable(copy) and not (isinstance(copy, str) and copy == REPLAY):
        raise BellmaxError(f'copy must be a function of the environment, or "{REPLAY}", but is {copy!r:.80}.')
    return copy

"""Acting by a rule, and the one place that decides what a user's policy argument stands for."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from bellmax.compute.keys import seed_key
from bellmax.data import checks, experience, spaces
from bellmax.data.experience import Rollout, TimeStep
from bellmax.data.masks import Warn
from bellmax.data.specs import EnvSpec
from bellmax.envs import names
from bellmax.envs.base import Envs
from bellmax.envs.rule_images import parts_within
from bellmax.envs.rules import RANDOM, Place, Planner, Question, Rule, RuleCopies, read_answer, refusal
from bellmax.errors import BellmaxError, FileError
from bellmax.policies.engine import PolicyEngine
from bellmax.policies.policy import Policy, engine_of, load_policy
from bellmax.settings.tags import Resolved

Player = PolicyEngine | Rule
KINDS = f'a policy, its file or run folder, a function of the observation, "module:function", or "{RANDOM}"'


def player_of(given: Any, role: str = "A policy") -> Player:
    """Returns the policy or the rule that an argument stands for. `role` begins the sentence of a refusal."""
    given = given.value if isinstance(given, Resolved) else given
    if isinstance(given, Planner):
        return Rule(given.answering, repr(given), planner=given)
    if isinstance(given, str) and given == RANDOM:
        return Rule(None, RANDOM)
    if isinstance(given, str) and names_a_function(given):
        module, _, name = given.partition(":")
        member = names.member_named(module, name, kind="function")
        return player_of(member) if isinstance(member, Policy | Planner) else Rule.of(member, given)
    if isinstance(given, str | os.PathLike):
        given = stored_policy(given, role)
    if isinstance(policy := getattr(given, "policy", given), Policy) and not callable(given):  # A run has a policy.
        return playable(engine_of(policy))
    if not callable(given):
        raise BellmaxError(f"{role} must be {KINDS}, but is {given!r:.80}.")
    return Rule.of(given)


def playable(player: Player) -> Player:
    """Returns what acts for a policy in the user's environment, which is nearly always the policy itself."""
    return player if isinstance(player, Rule) else cast(Player, player.function.model.spec.task.player(player))


def rule_of(given: Any, is_corrected: bool = False) -> Rule:
    """Like `player_of`, for an argument that must be a user's rule."""
    player = player_of(given, "The rule")
    if isinstance(player, Rule) and player.planner and is_corrected:
        raise BellmaxError("max_correction cannot be added to a Search, which would then search the corrections.")
    if not isinstance(player, Rule) or player.function is None:
        raise BellmaxError(f"The rule must be a function of the observation, but {given!r:.80} is none.")
    return player


def names_a_function(text: str) -> bool:
    return bool(names.FUNCTION.fullmatch(text)) and not Path(text).exists()


def stored_policy(path: str | os.PathLike[str], role: str) -> Policy:
    try:
        return load_policy(path)
    except FileError as error:
        raise FileError(f"{role} must be {KINDS}. {error}") from None


class RuleActor:
    """Asks a rule for the actions of a batch of environments, and checks them."""

    def __init__(self, rule: Rule, envs: Envs, seed: int) -> None:
        if "env" in rule.extras and not envs.shows_simulators:
            raise BellmaxError(
                f"The rule {rule.name} asks for env=, and the members of a compiled environment, or of a vector "
                "environment other than SyncVectorEnv, are out of its reach. Pass a function that makes a single "
                "Python environment, or let the rule use the observation."
            )
        self.rule = rule
        self._envs = envs
        if rule.planner:
            rule = rule._replace(function=rule.planner.answering(envs), extras=("info", "env"))
        self.copies = RuleCopies(rule, parts_within(envs.simulators())) if rule.function else None
        if self.copies and self.copies.holds_another_environment and "env" not in rule.extras:
            envs.warn_once(
                f"The rule {rule.name} holds an environment other than the one that it plays in, and sees no step "
                "there. To read the live one, give the rule a parameter named env."
            )
        self._seeds: Sequence[int] = [seed + index for index in range(envs.num_envs)]
        self._generators: dict[Place, np.random.Generator] = {}
        self._placeholders: dict[int, Any] = {}
        self._has_played = False
        self._adjust = rule.adjustment() if rule.adjustment else None

    @property
    def plays_side_by_side(self) -> bool:
        """Whether episodes that are played at once give what they would in turn. That shows only once it has played."""
        return self.copies is None or (self._has_played and not self.copies.has_state)

    def begin(self, seeds: Sequence[int]) -> None:
        """Makes the random actions of each environment depend on the seed of its episode alone."""
        self._seeds, self._generators = seeds, {}

    def act(self, step: TimeStep, due: np.ndarray, spec: EnvSpec, seat: int = 0, role: str = "") -> Any:
        """Returns a batch of actions in the environment's dtypes. Those that are not `due` are placeholders.

        `role` follows the rule's name in a message, and says whom it plays in a game.
        """
        indices = np.flatnonzero(due).tolist()
        if self.copies is None:
            legal = spec.unpack(step.mask)
            answers = {index: self._random(spec, legal, (seat, index)) for index in indices if index < len(self._seeds)}
        else:
            questions = {i: Question(mask_for(self.rule, spec, step, i), step.first[i]) for i in indices}
            answers = self._envs.answers(self.copies, questions, step, seat) if indices else {}
            self._has_played |= bool(answers)
        if seat not in self._placeholders:
            self._placeholders[seat] = spec.layout.to_env_dtype(spaces.nearest_to_zero(spec.action, due.shape))
        action = experience.map_arrays(np.copy, self._placeholders[seat])
        write_answers(self.rule, spec, step, answers, action, self._envs.warn_once, role)
        return self._adjust(step, action) if self._adjust else action

    def _random(self, spec: EnvSpec, legal: np.ndarray | None, place: Place) -> Any:
        seat, index = place
        if place not in self._generators:
            self._generators[place] = np.random.default_rng(seed_key(self._seeds[index], f"random play {seat}"))
        action = spec.layout.random(self._generators[place], 1, None if legal is None else legal[index, None])
        return experience.map_arrays(lambda values: values[0], action)


def mask_for(rule: Rule, spec: EnvSpec, step: TimeStep, index: int) -> np.ndarray | None:
    """Returns the flat mask. For a single choice among a `Sequence` or `Graph`, it has no padding either."""
    if step.mask is None or "mask" not in rule.extras:
        return None
    mask: np.ndarray = spec.unpack(step.mask[index]).astype(np.int8)
    if len(spec.layout.sizes) == 1 and spec.options.parts:
        counts = spec.loose_counts(spec.present(step[index].observation, 0))
        return mask[: counts.get(spec.options.parts[0].among or "")]
    return mask


def write_answers(
    rule: Rule, spec: EnvSpec, step: TimeStep, answers: Mapping[int, Any], action: Any, warn_once: Warn, role: str = ""
) -> None:
    """Checks a rule's answers, and writes each to its row of a batch of actions."""
    for index, answer in answers.items():
        values = read_answer(rule, spec.action, answer, warn_once, role)
        for column, value in zip(spec.action.flatten(action), values, strict=True):
            column[index] = value
    if spec.mask_bytes and rule.function:
        for fault, where in _faults(spec, step, action).items():
            if wrong := [index for index in answers if where[0, index]]:
                raise refusal(rule, answers[wrong[0]], role, f"{fault}.")


def _faults(spec: EnvSpec, step: TimeStep, action: Any) -> checks.Faults:
    step = dataclasses.replace(step, observation=None, first=np.zeros_like(step.first), fields={})
    rollout = Rollout(experience.stack([step, step]), experience.map_arrays(lambda values: values[None], action))
    return checks.transition_faults(spec, rollout)

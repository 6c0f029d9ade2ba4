"""The only declaration of shapes. Every other shape is derived from an `EnvSpec`."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import gymnasium
import numpy as np

from bellmax.data import choices, masks, sets, spaces
from bellmax.data.actions import ActionLayout
from bellmax.data.declarations import MASK_KEY, Choice, Constraint, Declarations
from bellmax.data.experience import Rollout, TimeStep, blank_carry, with_tuples
from bellmax.data.fields import INFO, LOGGED_FIELDS, Producer, StepField, declared_fields, filled_fields
from bellmax.data.options import Options
from bellmax.data.sets import SetSpec
from bellmax.data.spaces import Space
from bellmax.data.task import Task
from bellmax.errors import BellmaxError, suggest
from bellmax.settings import checked
from bellmax.settings.tables import differences, to_table

NOTHING = Declarations()


@dataclass(frozen=True)
class EnvSpec:
    """Describes the observations and actions of one environment."""

    observation: Space
    """The observation space without the mask, so that no encoder or normalizer can touch the mask."""
    action: Space
    masked: bool = False
    """Whether the environment gives masks."""
    mask_key: str | None = None
    """The key of the mask in raw observations, if they hold it."""
    fields: tuple[StepField, ...] = ()
    """What each step carries besides its observation, reward and flags."""
    sets: tuple[SetSpec, ...] = ()
    choices: tuple[tuple[str, Choice], ...] = ()
    task: Task = Task()  # noqa: RUF009 (it is frozen)
    constraints: tuple[tuple[str, Constraint], ...] = ()
    reward_weights: tuple[tuple[str, float], ...] = ()

    def __post_init__(self) -> None:
        if not self.layout.sizes and self.masked:
            raise BellmaxError("The environment gives an action mask, but no part of its action is discrete.")
        for part in (part for part in self.options.parts if part.among):
            if part.among not in self.rows:
                advice = suggest(part.among, self.rows) if self.rows else "Declare it with Env(sets=)."
                raise BellmaxError(f"The choice {part.path!r} is among {part.among!r}, which is no set. {advice}")
            if self.options.size(part) != self.rows[part.among]:
                raise BellmaxError(
                    f"The choice {part.path!r} has {self.options.size(part):,} options, and the set {part.among!r} "
                    f"has room for {self.rows[part.among]:,} entities. They must be equal, so check the set's limit. "
                    "An option that is not an entity, such as waiting, needs a row too, with a feature that marks it."
                )

    @classmethod
    def of(cls, observation: Any, action: Any, masked: bool = False, declared: Declarations = NOTHING) -> "EnvSpec":
        """Returns the spec for two Gymnasium spaces. `masked` means that a mask comes outside the observation."""
        key = declared.mask_key
        inside = isinstance(observation, gymnasium.spaces.Dict) and key in observation.spaces
        if inside:
            observation = gymnasium.spaces.Dict([(name, part) for name, part in observation.items() if name != key])
        elif not masked and key != MASK_KEY:
            raise BellmaxError(f"mask_key is {key!r}, but neither the observation nor info has that key.")
        action = spaces.from_gymnasium(action, "action")
        options = choices.options_of(action, declared.choices, masked=False)
        limits = {part.among: options.size(part) for part in options.parts if part.among}
        observation, found = sets.read_space(observation, declared.sets, limits)
        return cls(
            observation,
            action,
            masked=masked or inside,
            mask_key=key if inside else None,
            fields=declared_fields(declared.info, declared.discount_key),
            sets=found,
            choices=tuple(sorted(declared.choices.items())),
            constraints=tuple(sorted(declared.constraints.items())),
            reward_weights=tuple(declared.reward_weights.items()),
        )

    @cached_property
    def info(self) -> tuple[str, ...]:
        """The keys that `Env(info=)` keeps."""
        return tuple(field.name.removeprefix(INFO) for field in self.fields if field.is_info)

    @property
    def table(self) -> Any:
        """The `Table` that turns the rows of a `Log` into observations, or None if the spec is not from a `Log`."""
        return self.task.table

    def fields_of(self, producer: Producer) -> tuple[StepField, ...]:
        return tuple(field for field in self.fields if field.producer == producer)

    def extras(self, batch: tuple[int, ...], given: Mapping[str, Any] | None = None) -> dict[str, Any] | None:
        """Returns the policy's fields as `Rollout.extras` holds them. A field that is not given has its default."""
        return filled_fields(self.fields_of("policy"), batch, given or {}) or None

    def with_fields(self, added: Iterable[StepField]) -> Self:
        fields = (*self.fields, *added)
        if twice := [name for name, count in collections.Counter(each.name for each in fields).items() if count > 1]:
            raise BellmaxError(f"Two fields of a step are named {twice[0]!r}. Give each a name of its own.")
        return dataclasses.replace(self, fields=fields)

    @property
    def is_logged(self) -> bool:
        """Whether its steps carry the weights and hashes of logged decisions."""
        return LOGGED_FIELDS[0] in self.fields

    def logged(self, is_logged: bool = True) -> Self:
        own = tuple(field for field in self.fields if field not in LOGGED_FIELDS)
        return (
            self if is_logged == self.is_logged else dataclasses.replace(self, fields=own + LOGGED_FIELDS * is_logged)
        )

    def continuing(self, stored: "EnvSpec") -> "EnvSpec":
        """Returns the spec with which to go on from stored weights. One that was inferred from data gives way."""
        if not (self.task.is_inferred and stored.task.is_inferred):
            return self
        return EnvSpec(stored.observation, stored.action, fields=self.fields, task=stored.task)

    @cached_property
    def options(self) -> Options:
        return choices.options_of(self.action, dict(self.choices), self.masked)

    @cached_property
    def layout(self) -> ActionLayout:
        return ActionLayout(self.action, declared=self.options)

    @cached_property
    def mask_bytes(self) -> int:
        """The size of `TimeStep.mask`. A choice among a set has a mask even if the environment gives none."""
        has_mask = self.masked or any(part.among for part in self.options.parts)
        return -(-self.options.mask_size // 8) * has_mask

    @cached_property
    def counts(self) -> dict[str, int]:
        """The number of rows of each array that belongs to a set, by path."""
        leaves = sets.leaves_by_path(self.observation)
        return {path: leaves[path].shape[0] for each in self.sets for path in (*each.by_row, *each.by_link)}

    @cached_property
    def rows(self) -> dict[str, int]:
        """The number of rows of each set, by path."""
        return {each.path: self.counts[each.rows[0]] for each in self.sets}

    def resized(self, counts: Mapping[str, int]) -> Self:
        """Returns the spec with other `counts`. No weight belongs to a row, so the same policy still works."""
        if counts == self.counts:
            return self
        rows = {each.path: counts[each.rows[0]] for each in self.sets}
        sizes = {part.path: rows[part.among] for part in self.options.parts if part.among}
        observation, action = sets.resized(self.observation, counts), choices.with_sizes(self.action, sizes)
        return dataclasses.replace(self, observation=observation, action=action)

    def fitted_to(self, observation: Any, batch: int) -> Self:
        """Returns the spec resized to the sets in a padded observation, which has `batch` leading axes."""
        if not self.sets:
            return self
        arrays = sets.by_path(self.observation, observation)
        counts: dict[str, int] = {}
        for group in (paths for each in self.sets for paths in (each.by_row, each.by_link) if paths):
            shape = np.shape(arrays[group[0]])
            counts |= dict.fromkeys(group, max(shape[batch], 1) if len(shape) > batch else self.counts[group[0]])
        return self.resized(counts)

    def padded(self, observation: Any, is_limited: bool = True) -> Any:
        return sets.padded(self.observation, self.sets, observation, is_limited)

    def present(self, observation: Any, batch: int, xp: Any = np) -> dict[str, Any]:
        """Returns, for each set, which rows of a padded observation are in use."""
        arrays = sets.by_path(self.observation, observation)
        return {each.path: each.flags(arrays, batch, xp) for each in self.sets}

    def loose_counts(self, present: Mapping[str, np.ndarray]) -> dict[str, int]:
        """Returns the number of entities in each `Sequence` and `Graph` of one observation."""
        loose = (each.path for each in self.sets if each.form != "arrays")
        return {path: int(present[path].nonzero()[0].max(initial=-1)) + 1 for path in loose}

    def legal(
        self, observation: Any, mask: Any, batch: tuple[int, ...], xp: Any = np, warn_once: masks.Warn | None = None
    ) -> Any:
        """Converts a mask in any accepted form, or None, to a flat one that also forbids the absent rows of sets."""
        if not self.choices:
            return masks.read(self.action, mask, batch, xp, warn_once)
        present = self.present(observation, len(batch), xp)
        if mask is not None:
            counts = {} if batch else self.loose_counts(present)
            mask = choices.read_mask(self.layout, mask, counts, batch, xp, warn_once)
        return self.options.playable(mask, present, batch, xp)

    def mask_in(self, observation: Any) -> Any:
        if self.mask_key not in observation:
            raise BellmaxError(f'observation["{self.mask_key}"] is missing; the given keys are {list(observation)}.')
        return observation[self.mask_key]

    def unpack(self, mask: Any, xp: Any = np) -> Any:
        """Unpacks `TimeStep.mask` to `bool[..., options]`."""
        return None if mask is None else xp.unpackbits(mask, axis=-1, count=self.options.mask_size).astype(bool)

    def blank_step(self, batch: tuple[int, ...]) -> TimeStep:
        return TimeStep(
            spaces.zeros(self.observation, batch),
            np.zeros(batch, np.float32),
            np.ones(batch, bool),
            np.zeros(batch, bool),
            np.zeros(batch, bool),
            np.full((*batch, self.mask_bytes), 255, np.uint8) if self.mask_bytes else None,
            fields=filled_fields(self.fields_of("environment"), batch),
        )

    def blank_rollout(self, length: int, columns: int, carry: Any = None) -> Rollout:
        carry = blank_carry(carry, length + 1, columns)
        action = spaces.zeros(self.action, (length, columns))
        extras = self.extras((length, columns))
        return Rollout(self.blank_step((length + 1, columns)), action, carry=carry, extras=extras)

    def require_same(self, other: "EnvSpec", mine: str, theirs: str, any_order: bool = False) -> None:
        """Refuses a spec on which the same policy could not act, naming what differs.

        Values are found by key, so most callers allow `any_order` of keys. Masked actions must keep their order.
        """
        if found := differences(_summary(self, any_order), _summary(other, any_order)):
            raise BellmaxError(f"{theirs} does not fit {mine}: {'; '.join(found):.600}.")

    def require_playable(self, other: "EnvSpec", mine: str, theirs: str) -> None:
        """Works like `require_same`, but allows keys in any order and sets of any size."""
        if self.sets and self.sets == other.sets:
            size = dict.fromkeys(self.counts, max(*self.counts.values(), *other.counts.values()) + 1)
            self.resized(size).require_same(other.resized(size), mine, theirs, any_order=True)
        else:
            self.require_same(other, mine, theirs, any_order=True)

    def ordered_like(self, other: "EnvSpec") -> Self:
        """Returns the spec with its keys in the order of `other`, which must otherwise be the same."""
        other = other.resized(self.counts)
        return dataclasses.replace(self, observation=other.observation, action=other.action)

    def to_json(self) -> dict[str, Any]:
        nests = {"observation": spaces.to_json(self.observation), "action": spaces.to_json(self.action)}
        optional = _declarations(self) if self.sets or self.choices else {}
        optional |= self.task.to_json()
        optional |= {"constraints": to_table(dict(self.constraints))} if self.constraints else {}
        optional |= {"reward_weights": dict(self.reward_weights)} if self.reward_weights else {}
        return nests | {"masked": self.masked, "mask_key": self.mask_key, "fields": to_table(self.fields)} | optional

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "EnvSpec":
        observation, action = (spaces.from_json(data[name], name) for name in ("observation", "action"))
        return cls(
            observation,
            action,
            masked=data["masked"],
            mask_key=data["mask_key"],
            fields=checked(data["fields"], tuple[StepField, ...], "The fields"),
            sets=tuple(SetSpec(**with_tuples(table)) for table in data.get("sets", ())),
            choices=tuple((path, Choice(**table)) for path, table in data.get("choices", {}).items()),
            task=Task.from_json(data),
            constraints=tuple((key, Constraint(**table)) for key, table in data.get("constraints", {}).items()),
            reward_weights=tuple(data.get("reward_weights", {}).items()),
        )


def _declarations(spec: EnvSpec) -> dict[str, Any]:
    found = [
        {name: list(part) if isinstance(part, tuple) else part for name, part in vars(each).items()}
        for each in spec.sets
    ]
    return {"sets": found, "choices": {path: vars(choice) for path, choice in spec.choices}}


def _summary(spec: EnvSpec, any_order: bool) -> dict[str, Any]:
    leaves = (*spec.observation.leaves, *spec.action.leaves)
    declared = _declarations(spec)
    for each in declared["sets"]:
        del each["ordered"]  # It chooses how a new model is built, and a stored one has its own rule.
    summary: dict[str, Any] = {leaf.name: spaces.to_json(leaf) for leaf in leaves}
    masked = [leaf for leaf in spec.action.leaves if spec.mask_bytes and masks.sizes_of(leaf)]
    return summary | {
        "the order of keys": [leaf.name for leaf in (masked if any_order else leaves)],
        "masked": spec.masked,
        "table": spec.table and spec.table.to_json(),
        **declared,
    }

"""Declarations that an environment seems to lack."""

from collections.abc import Iterable, Iterator

from bellmax.data.choices import action_paths
from bellmax.data.masks import sizes_of
from bellmax.data.sets import array_paths
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec

FEWEST_THINGS = 5


def likely_sets(spec: EnvSpec) -> Iterator[str]:
    """For each choice that has as many options as some array has rows, or one more."""
    arrays = dict(zip(array_paths(spec.observation), spec.observation.leaves, strict=True))
    for path, leaf in zip(action_paths(spec.action), spec.action.leaves, strict=True):
        sizes = set(sizes_of(leaf))
        if len(sizes) != 1 or (size := sizes.pop()) < FEWEST_THINGS or path in dict(spec.choices):
            continue
        tables = [name for name, array in arrays.items() if len(array.shape) == 2 and size in array.shape]
        flags = [
            name for name, each in arrays.items() if each.shape == (size,) and each.categorical and max(each.high) == 1
        ]
        lists = [name for name, array in arrays.items() if array.shape == (size,) and name not in flags]
        if (rows := next(iter(tables or lists), None)) is None:
            yield from _one_row_short(leaf.name, size, arrays.values())
            continue
        present = f'present="{flags[0]}"' if flags else ""
        layout = "" if arrays[rows].shape[0] == size else " Transpose it, so that each has a row."
        yield (
            f"{leaf.name} has {size:,} options, like an axis of {arrays[rows].name}. If it picks one of those "
            f'things, declare Env(sets={{"{rows}": Set({present})}}, choices={{"{path}": Choice(among="{rows}")}}), '
            f"or --env.sets '{rows}={{{present}}}' --env.choices '{path}={{among=\"{rows}\"}}'.{layout}"
        )


def _one_row_short(choice: str, size: int, arrays: Iterable[ArraySpec]) -> Iterator[str]:
    for array in arrays:
        if len(array.shape) == 2 and array.shape[0] == size - 1 != array.shape[1]:  # A square is rather a board.
            yield (
                f"{choice} has {size:,} options, one more than {array.name} has rows. If it picks one of those things "
                "or none, add a row for none, with a feature that marks it, and check again for the declaration."
            )

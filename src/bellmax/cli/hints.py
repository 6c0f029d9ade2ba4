"""An environment's sets in words: those that are declared, and those that it seems to have."""

from collections.abc import Iterable, Iterator, Mapping

from bellmax.data.choices import action_paths
from bellmax.data.masks import sizes_of
from bellmax.data.sets import leaves_by_path
from bellmax.data.spaces import ArraySpec
from bellmax.data.specs import EnvSpec

FEWEST_THINGS = 5


def declared_sets(spec: EnvSpec) -> Iterator[str]:
    for each in spec.sets:
        choosers = ", ".join(part.path for part in spec.options.parts if part.among == each.path)
        use = f"{choosers} chooses among them" if choosers else "no choice is among them"
        yield f"{each.path} has up to {spec.rows[each.path]:,} things{' with links' * bool(each.links)}; {use}"


def likely_sets(spec: EnvSpec) -> Iterator[str]:
    """For each choice that has as many options as some set or array has rows, or one more."""
    arrays = {path: leaf for path, leaf in leaves_by_path(spec.observation).items() if path not in spec.counts}
    for path, leaf in zip(action_paths(spec.action), spec.action.leaves, strict=True):
        sizes = set(sizes_of(leaf))
        if len(sizes) != 1 or (size := sizes.pop()) < FEWEST_THINGS or path in dict(spec.choices):
            continue
        if declared := next((name for name, rows in spec.rows.items() if rows == size), None):
            yield (
                f"{leaf.name} has {size:,} options, like the set {declared}. If it picks one of those things, add "
                f'Env(choices={{"{path}": Choice(among="{declared}")}}), or {_choice_flag(path, declared)}.'
            )
        else:
            yield from _undeclared(path, leaf, size, arrays)


def _undeclared(path: str, choice: ArraySpec, size: int, arrays: Mapping[str, ArraySpec]) -> Iterator[str]:
    tables = [name for name, array in arrays.items() if len(array.shape) == 2 and size in array.shape]
    flags = [
        name for name, each in arrays.items() if each.shape == (size,) and each.categorical and max(each.high) == 1
    ]
    lists = [name for name, array in arrays.items() if array.shape == (size,) and name not in flags]
    if (rows := next(iter(tables or lists), None)) is None:
        yield from _one_row_short(choice.name, size, arrays.values())
        return
    present = f'present="{flags[0]}"' if flags else ""
    doubt = f" Leave present out unless {flags[0]} marks the rows in use." if flags else ""
    layout = "" if arrays[rows].shape[0] == size else " Transpose it, so that each has a row."
    yield (
        f"{choice.name} has {size:,} options, like an axis of {arrays[rows].name}. If it picks one of those "
        f'things, declare Env(sets={{"{rows}": Set({present})}}, choices={{"{path}": Choice(among="{rows}")}}), '
        f"or --env.sets '{rows}={{{present}}}' {_choice_flag(path, rows)}.{doubt}{layout}"
    )


def _choice_flag(path: str, among: str) -> str:
    return f"--env.choices '{path}={{among=\"{among}\"}}'"


def _one_row_short(choice: str, size: int, arrays: Iterable[ArraySpec]) -> Iterator[str]:
    for array in arrays:
        if len(array.shape) == 2 and array.shape[0] == size - 1 != array.shape[1]:  # A square is rather a board.
            yield (
                f"{choice} has {size:,} options, one more than {array.name} has rows. If it picks one of those things "
                "or none, add a row for none, with a feature that marks it, and check again for the declaration."
            )

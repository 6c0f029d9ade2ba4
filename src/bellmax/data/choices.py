"""Turns `Env(choices=)` into `Options`, and reads the masks of actions that have such declarations."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from bellmax.data import masks, spaces
from bellmax.data.actions import ActionLayout
from bellmax.data.declarations import Choice
from bellmax.data.options import MAX_TABLE, Options, Part
from bellmax.data.spaces import ArraySpec, Space
from bellmax.errors import BellmaxError, suggest

MAX_DISTINCT = 64


def action_paths(action: Space) -> list[str]:
    return [path or "action" for path in spaces.paths(action)]


def options_of(action: Space, declared: Mapping[str, Choice], masked: bool) -> Options:
    if not declared:
        return Options(masks.sizes_of(action))
    leaves = zip(action_paths(action), action.leaves, strict=True)
    sizes = {path: own for path, leaf in leaves if (own := masks.sizes_of(leaf))}
    for path in declared:
        _require_valid(path, declared, sizes)
    parts, start = [], 0
    for path, own in sizes.items():
        choice = declared.get(path, Choice())
        after = None if choice.after is None else list(sizes).index(choice.after)
        parts.append(Part(path, range(start, start + len(own)), choice.among, choice.distinct and len(own) > 1, after))
        start += len(own)
    tables = [masked and part.after is not None and len(part.picks) == 1 for part in parts]
    return Options(masks.sizes_of(action), tuple(parts)).with_tables(tables)


def _require_valid(path: str, declared: Mapping[str, Choice], sizes: Mapping[str, tuple[int, ...]]) -> None:
    choice = declared[path]
    for name in filter(None, (path, choice.after)):
        if name not in sizes:
            raise BellmaxError(
                f"Env(choices=) names {name!r}, which is no discrete array of the action. {suggest(name, sizes)}"
            )
    own = sizes[path]
    if len(set(own)) > 1:
        raise BellmaxError(f"The picks of the choice {path!r} must have one size, but have {list(own)!s:.80}.")
    if choice.distinct and len(own) > min(own[0], MAX_DISTINCT):
        raise BellmaxError(
            f"The choice {path!r} has {len(own):,} distinct picks among {own[0]:,} options; the limit is "
            f"{min(own[0], MAX_DISTINCT)}. Take fewer in each step."
        )
    if choice.after and len(sizes[choice.after]) > 1:
        raise BellmaxError(f"The choice {path!r} comes after {choice.after!r}, which must be a single choice.")
    chain = [path]
    while (earlier := declared.get(chain[-1], Choice()).after) is not None:
        chain.append(earlier)
        if earlier in chain[:-1]:
            raise BellmaxError(f"Choices cannot come after each other in a circle: {' after '.join(chain)}.")


def with_sizes(action: Space, sizes: Mapping[str, int]) -> Space:
    """Returns the action space with the given number of options in the arrays at these paths."""

    def resized(leaf: ArraySpec, size: int) -> ArraySpec:
        high = tuple(low + size - 1 for low in leaf.low)
        fits = leaf.dtype.kind in "iu" and max(high) <= np.iinfo(leaf.dtype).max
        return dataclasses.replace(leaf, high=high, dtype=leaf.dtype if fits else np.dtype(np.int32), categorical=True)

    named = zip(action_paths(action), action.leaves, strict=True)
    return spaces.with_leaves(action, [resized(leaf, sizes[path]) if path in sizes else leaf for path, leaf in named])


def read_mask(
    layout: ActionLayout, mask: Any, counts: Mapping[str, int], batch: tuple[int, ...], xp: Any, warn_once: Any
) -> Any:
    """Converts a mask in any accepted form to a flat one. It may omit the padding of a set that is in `counts`."""
    action, options = layout.space, layout.options
    parts = masks.by_leaf(action, mask, batch)
    has_tables = options.mask_size > sum(options.sizes)
    if parts is None and has_tables and hasattr(mask, "shape") and mask.shape == (*batch, options.mask_size):
        return masks.as_flags(mask, batch, xp, action.name)
    if parts is None:
        flat = masks.read(action, mask, batch, xp, warn_once)
        return xp.concatenate([flat, xp.ones((*batch, options.mask_size - flat.shape[-1]), bool)], -1)

    given = dict(zip(action_paths(action), zip(action.leaves, parts, strict=True), strict=True))
    entries, tables = [], []
    for part in options.parts:
        leaf, own = given[part.path]
        if own is None or not (part.among or part.is_dependent):
            flat, table = masks.read(leaf, own, batch, xp, warn_once), None
        else:
            flat, table = _read_declared(options, part, masks.as_flags(own, batch, xp, leaf.name), counts, batch, xp)
        entries.append(flat)
        if part.has_table:
            table = xp.ones((*batch, *options.table_shape(part)), bool) if table is None else table
            tables.append(table.reshape(*batch, -1))
    return xp.concatenate([*entries, *tables], -1)


def _read_declared(
    options: Options, part: Part, flags: Any, counts: Mapping[str, int], batch: tuple[int, ...], xp: Any
) -> tuple[Any, Any]:
    """Returns the part's flat mask, and its table of legal pairs if the mask has one."""
    shape = flags.shape[len(batch) :]
    picks, size = len(part.picks), options.size(part)

    def lengths(each: Part) -> tuple[int, ...]:
        return options.size(each), counts.get(each.among or "", options.size(each))

    def padded(*wanted: int) -> Any:
        result = flags
        for axis, missing in enumerate((end - now for end, now in zip(wanted, shape, strict=True)), len(batch)):
            if missing:  # np.pad would cost as much as a simple environment's step.
                blank = xp.zeros((*result.shape[:axis], missing, *result.shape[axis + 1 :]), bool)
                result = xp.concatenate([result, blank], axis)
        return result

    if len(shape) == 1 and shape[0] in lengths(part):
        return xp.concatenate([padded(size)] * picks, -1), None
    if shape == (picks * size,):
        return flags, None
    is_grid = len(shape) == 2 and shape[1] in lengths(part)
    if is_grid and part.after is not None and picks == 1 and shape[0] in lengths(options.parts[part.after]):
        if not part.has_table:
            raise BellmaxError(f"A table for the choice {part.path!r} may have at most {MAX_TABLE:,} entries.")
        table = padded(*options.table_shape(part))
        return table.any(-2), table
    if is_grid and shape[0] == picks:
        return padded(picks, size).reshape(*batch, -1), None
    forms = f"{size:,} entries" + f", or a row of them for each of its {picks} picks" * (picks > 1)
    forms += f", or a row of them for each option of {options.parts[part.after or 0].path!r}" * part.has_table
    raise BellmaxError(f"The mask for the choice {part.path!r} must have {forms}, but has the shape {shape}.")

"""Checks, before a run's first step, that it will be able to save its checkpoints and exports."""

import shutil
from collections.abc import Callable

from bellmax.drivers.base import Driver
from bellmax.errors import BellmaxError, FileError, warn
from bellmax.export import programs
from bellmax.policies import storage
from bellmax.replay.ring import BOOKKEEPING_BYTES, row_bytes
from bellmax.runs.experiment import Experiment
from bellmax.runs.triggers import Export
from bellmax.storage import checkpoints
from bellmax.storage.folder import RunFolder


def require_savable(plan: Experiment, driver: Driver, folder: RunFolder) -> None:
    learner = driver.learner
    policy = learner.policy.function
    first_save = storage.size_of(policy, folder.last_policy)
    first_save += checkpoints.size_of(folder.checkpoint(plan.steps), driver.parts)
    _require_disk(first_save, folder, "Choose another run_dir, or make room")

    # A trigger may stop the run long before its end, and then a problem that comes later is only worth a warning.
    may_stop_early = any(trigger.may_stop for trigger in plan.all_triggers)

    def check_ahead(check: Callable[..., object], *arguments: object) -> None:
        try:
            check(*arguments)
        except BellmaxError as error:
            if not may_stop_early:
                raise
            warn(f"This run will fail unless a trigger stops it in time. {error}")

    if growth := _growth_of_replay(plan, driver):
        check_ahead(_require_disk, first_save + growth, folder, "Choose another run_dir, or lower replay.capacity")
    for trigger in plan.all_triggers:
        if isinstance(trigger, Export) and plan.steps // trigger.every > learner.steps // trigger.every:
            check_ahead(programs.serialized, policy.sampled() if trigger.sampled else policy, f".{trigger.format}")


def _growth_of_replay(plan: Experiment, driver: Driver) -> float:
    """Returns the bytes that replay has yet to add to a checkpoint, which holds only the rows written so far."""
    store = driver.learner.source.store
    if store is None or plan.dataset is not None:  # A dataset's rows are there from the start.
        return 0
    rows = min(plan.steps, store.ring.capacity) - store.filled_rows()
    return max(rows, 0) * (row_bytes(store.spec.blank_rollout(1, 1, store.carry)) - BOOKKEEPING_BYTES)


def _require_disk(needed: float, folder: RunFolder, remedy: str) -> None:
    try:
        disk = shutil.disk_usage(folder.path)
    except OSError:
        return
    free = disk.free + sum(path.stat().st_size for path in folder.saved_checkpoints())  # They get replaced.
    if disk.total and needed > free:  # Some mounts of remote storage give no size.
        raise FileError(
            f"A checkpoint and its policy need {needed / 2**20:,.1f} MiB, and the disk of {folder.path} has "
            f"{free / 2**20:,.1f} MiB free. {remedy}."
        )

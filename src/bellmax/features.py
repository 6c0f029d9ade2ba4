"""The only place where the core names a feature. An entry is imported when a run or a file calls for it."""

from pkgutil import resolve_name as load

__all__ = ["load"]

TASKS = {
    "game": "bellmax.games.task:GameTask",
    "table": "bellmax.tables.schema:Table",
    "correction": "bellmax.imitation.corrected_policy:CorrectionTask",
}
"""The kinds of `Task`, by the key that marks each in a stored spec."""
ADAPTERS = {"turn-based": "bellmax.games.pettingzoo:TurnBased", "parallel": "bellmax.games.pettingzoo:Simultaneous"}
"""The kinds of `ForeignEnv`, by the interface of the environment that each adapts."""
PHASES = {"watching": "bellmax.exploration.phases:RewardWatch", "exploring": "bellmax.exploration.phases:Explorer"}
"""The kinds of `Phase` that a learner passes through, by their names in a checkpoint."""
PGX = "bellmax.games.compiled:Pgx"
EXPORT = "bellmax.export.programs:export"

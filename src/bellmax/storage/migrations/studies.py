"""The versions of a study's record."""

from typing import Any

Content = dict[str, Any]


def from_version_1(record: Content) -> Content:
    """A study keeps its seeds and its number of episodes, so that new scores can be compared with the old ones.

    Version 1 counted a killed job as a failure, and kept no reason for a failed repeat. Both are run again.
    """
    trials = [trial for trial in record["trials"] if not (trial["error"] or "").startswith("Its process died")]
    for trial in trials:
        trial["repeats"] = {index: score for index, score in trial["repeats"].items() if score is not None}
    return record | {"trials": trials, "seed_offset": 0, "episodes": 20}

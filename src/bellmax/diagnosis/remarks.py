"""What is worth saying about a run although it is no fault."""

from collections.abc import Iterator

from bellmax.diagnosis.evidence import ENOUGH, Evidence
from bellmax.diagnosis.findings import LATE, PINNED, compared_with_the_start, findings

STILL_RISING = 0.05
"""A run is still rising if its last quarter brought this share of its whole gain."""


def remarks(run: Evidence) -> Iterator[str]:
    if not run.rows or run.is_stuck or run.rows[-1].get("policy_unchanged"):
        return
    if run.gain is not None:
        doubt = "The difference is not significant." if run.gain.size >= ENOUGH else "These are too few to tell."
        yield compared_with_the_start(run) + ("" if run.has_improved else f" {doubt}")
    elif not run.has_improved and not findings(run) and run.rows[-1]["episodes"]:
        yield "The run cannot tell whether its policy has improved. Score it with evaluate or `bellmax eval`."
    if (run.has_improved or not run.started_from_a_policy) and (rising := _still_rising(run)):
        yield rising
    if run.mean("pinned_actions", LATE) > PINNED:
        yield "The actions sit at the same bound whatever is observed. Widen the bounds if more would be better."


def _still_rising(run: Evidence) -> str | None:
    before, late = run.stretch(0.5, LATE), run.stretch(LATE, 1)
    if before is None or late is None or not run.starts or not late.exceeds(before, confidence=0.95):
        return None
    if late.mean - before.mean < STILL_RISING * (late.mean - run.starts[0].mean):
        return None
    return (
        f"The {run.measure} in training was still rising, from {before.mean:,.4g} in the third quarter to "
        f"{late.mean:,.4g} in the last. More steps may give a better policy."
    )

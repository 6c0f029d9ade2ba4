"""The findings about a run's limits, and about a choice among its policies that fell back on an early one."""

from collections.abc import Iterator

import numpy as np

from bellmax.acting.episodes import COST, VIOLATION
from bellmax.constraints.controller import PRICE
from bellmax.evaluation.comparisons import counted
from bellmax.evaluation.costs import clearly_exceeded, cost_in_words
from bellmax.evaluation.evidence import LATE, Evidence
from bellmax.evaluation.losses import Words
from bellmax.evaluation.scores import cost_scores
from bellmax.evaluation.verdict import POLICY
from bellmax.maths.intervals import in_digits

EARLY = 0.5
"""A policy from before this share of a run is an early one."""


def unmet_limits(run: Evidence) -> Words:
    if run.delivery is None or not run.delivery.unmet:
        return None
    result, unmet = run.delivery.evaluation, run.delivery.unmet
    nearest = "; ".join(cost_in_words(result, key) for key in unmet)
    limits = f"the limit on {' and '.join(unmet)}" + " together with the others" * (
        len(result.constraints) > len(unmet)
    )
    if not run.rows[-1]["episodes"] and not run.is_offline:
        late = run.mean(COST + unmet[0], LATE)
        in_training = "" if np.isnan(late) else f" Late in training, {unmet[0]} was {in_digits(late)} per step."
        return (
            f"No policy was shown to meet {limits}. No training episode has ended, so a limit per episode cannot be "
            f"judged, and one per step must also hold in training.{in_training}",
            "Give the environment a time limit, and check that some way of acting can meet the limit in the long run.",
        )
    if not result.exceeded:
        return (
            f"No policy was shown to meet {limits}. In {counted(len(result.returns))} of the nearest one, {nearest}.",
            "Train longer, which also allows more episodes to show it.",
        )
    key = result.exceeded[0]
    before, late = (run.mean(COST + key, *stretch) for stretch in ((0.5, LATE), (LATE, 1)))
    is_nearing = run.constraints[key].excess(late) < 0.8 * run.constraints[key].excess(before)
    advice = "Check that some way of acting can meet it, and that the observation shows what the cost depends on."
    return (
        f"No policy met {limits}. Under the nearest one, {nearest}.",
        "The cost was still nearing its limit, so train longer." if is_nearing else advice,
    )


def exceeds_limit_on_new_episodes(run: Evidence) -> Words:
    result = run.verdict.comparison.evaluations.get(POLICY) if run.verdict.comparison else None
    if result is None or unmet_limits(run) or not (keys := clearly_exceeded(result)):
        return None
    return (
        f"On new episodes the policy breaks a limit: {'; '.join(cost_in_words(result, key) for key in keys)}.",
        "Do not use it. Train longer, or with a tighter limit.",
    )


def cost_never_given(run: Evidence) -> Words:
    if run.delivery is None or not (keys := [key for key in run.constraints if not _was_given(run, key)]):
        return None
    return (
        f'No step has given info["{keys[0]}"], so nothing shows that its limit is met.',
        "Check the name, and give the key as 0 on the steps without a cost.",
    )


def _was_given(run: Evidence, key: str) -> bool:
    assert run.delivery is not None
    return bool(len(run.values(f"info_mean/{key}")) or np.isfinite(run.delivery.evaluation.info_means[key]).any())


def only_an_early_policy_met_limits(run: Evidence) -> Words:
    delivery = run.delivery
    if delivery is None or delivery.unmet or not delivery.last_is_unmet or delivery.step > EARLY * run.steps:
        return None
    score, late = delivery.evaluation.interval, run.mean("greedy_return", LATE)
    if not late - score.high > 0.1 * abs(late):
        return None
    return (
        f"Only an early policy was shown to meet the limits. It scores {in_digits(score.value)}, and later ones "
        f"scored about {in_digits(late)}.",
        "Train longer, so that the prices can settle and the last policies get more episodes to prove themselves.",
    )


def stuck_far_within_limits(run: Evidence) -> Words:
    """A high price can drive a policy to do nothing, where no gradient leads it back once the price has fallen."""
    is_released = run.has_paid_for_costs and not any(run.values(VIOLATION + key, LATE).any() for key in run.constraints)
    if run.delivery is None or run.delivery.unmet or not is_released:
        return None
    best, score = run.values("greedy_return").max(), run.delivery.evaluation.interval
    if best - score.high < abs(best) / 2 or run.has_improved:
        return None
    return (
        f"The policy was driven far within its limits, and stayed there. It scores {in_digits(score.value)}, where "
        f"policies beyond the limits scored up to {in_digits(best)}, so a better one probably lies between them.",
        "Try a lower learning_rate, or another agent.",
    )


def remarks(run: Evidence) -> Iterator[str]:
    """Yields what is worth knowing about the limits beside the findings."""
    for rival in run.verdict.rivals:
        if run.verdict.outcome(rival) == "loses" and run.verdict.exceeds_limits(rival):
            yield f"The loss to {run.verdict.words[rival]} is no finding, since that breaks a limit."
    if run.delivery is None:
        return
    result = run.delivery.evaluation
    for key in (key for key in run.constraints if _was_given(run, key)):
        if share := np.nan_to_num(run.violations(key)):
            yield f"In training, {share:.1%} of the episodes broke the limit on {key}."
        if key in run.delivery.unmet:
            continue
        if share and not np.ptp(cost_scores(result, key)) and not result.is_deterministic:
            count = len(result.returns)
            yield (
                f"The trial saw the same {key} in all its {counted(count)}, so it cannot rule out a bad episode "
                f"about once in {max(count // 2, 2):,}. If that would break the limit, evaluate on more."
            )
        yield _price_in_words(run, key)


def _price_in_words(run: Evidence, key: str) -> str:
    price, tenth = run.settled_price(key), abs(run.constraints[key].limit) / 10 or 0.01
    if price is None:
        return f"The price of the limit on {key} had not settled, so the run cannot tell what that limit costs."
    if price:
        return (
            f"Loosening the limit on {key} by {tenth:.3g} would add about {in_digits(price * tenth, 2)} to the return."
        )
    if run.values(PRICE + key).any():
        return f"The limit on {key} had a price only earlier in training, which may still have shaped the policy."
    return f"The limit on {key} never had a price, and so has cost no return."


FAILURES = (cost_never_given, unmet_limits, exceeds_limit_on_new_episodes)
"""The findings by which the delivered policy is not known to meet its limits."""

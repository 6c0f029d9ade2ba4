"""Findings: one function for each way in which a run goes wrong. A healthy run must get none of them."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from bellmax.data.sets import array_paths
from bellmax.evaluation import limits, losses
from bellmax.evaluation.evidence import LATE, Evidence
from bellmax.evaluation.losses import Words
from bellmax.evaluation.verdict import BASELINE, CONSTANT, START
from bellmax.goals.functions import DESIRED

PINNED = 0.95
"""Actions are pinned when this share of them sits at one and the same bound."""
EXPLORATION_SETTINGS = ("entropy_weight", "epsilon", "noise_scale", "entropy_share")


class Finding(NamedTuple):
    """Something that went wrong in a run."""

    name: str
    verdict: str
    """What happened, with the evidence."""
    advice: str

    def __str__(self) -> str:
        return f"{self.verdict} {self.advice}"


def no_updates(run: Evidence) -> Words:
    if run.rows[-1]["updates"]:
        return None
    return (
        f"Nothing was learned, since all {run.steps:,.0f} steps were warm-up.",
        "Train longer, or lower warmup_steps.",
    )


def unchanged_policy(run: Evidence) -> Words:
    if not run.rows[-1].get("policy_unchanged") or run.started_from_a_rule:
        return None
    return (
        f"The policy never changed: after {run.steps:,.0f} steps it has the weights that it started with.",
        "Train longer, and check that learning_rate is above 0.",
    )


def no_reward(run: Evidence) -> Words:
    if run.largest_reward != 0:
        return None
    return (
        f"No reward was ever seen: all {run.steps:,.0f} steps paid 0.",
        _hindsight_advice(run) or "Pay for progress toward the goal, or start some episodes near it.",
    )


def no_progress(run: Evidence) -> Words:
    if run.is_stuck and run.gain is not None:
        advice = "Keep the policy that the run started from, or train longer with a lower learning_rate."
        return f"The policy is worse than at the start. {run.verdict.against(START)}", advice
    if not run.is_stuck or run.end is None or collapse(run):
        return None
    lows, highs = run.values("min_reward"), run.values("max_reward")
    if len(lows) and lows.min() == highs.max() and run.end.deviation == 0:
        advice = f"Every step paid {lows[0]:g}, so pay for progress toward the goal, or train much longer."
    elif run.mean("explained_variance", LATE) < 0.1:
        advice = "Values explain little of it, so check that the observation shows what matters, or add a memory."
    else:
        advice = "Train longer, and check that the observation shows what a good decision depends on."
    numbers = f"{run.starts[0].mean:,.4g} at first, and {run.end.mean:,.4g} at the end"
    measure = run.measure if run.contest else f"{run.measure} in training"
    verdict = f"The {measure} is not significantly better than at the start: {numbers}."
    return verdict, _hindsight_advice(run) or advice


def _hindsight_advice(run: Evidence) -> str | None:
    replay = run.settings.get("replay")
    has_goals = run.spec and any(path.partition(".")[0] == DESIRED for path in array_paths(run.spec.observation))
    if not has_goals or (isinstance(replay, dict) and replay.get("hindsight")):
        return None
    return "The environment has goals, so train SAC or DQN with Replay(hindsight=True)."


def collapse(run: Evidence) -> Words:
    tenths = filter(None, (run.stretch(start, start + 0.1) for start in np.arange(0, 0.85, 0.05)))
    peak = max(tenths, default=None)
    if peak is None or run.end is None or not run.starts or run.chooses_policy:
        return None
    start = run.starts[0]
    if not (peak.exceeds(start) and peak.exceeds(run.end) and peak.mean - run.end.mean > (peak.mean - start.mean) / 2):
        return None
    best = " or ".join(map(str, run.folder.best_policies())) if run.folder else None
    kept = f"The best policy is {best}." if best else "Evaluate would have kept the best policy."
    return (
        f"The {run.measure} rose and collapsed: from {start.mean:,.4g} to {peak.mean:,.4g} near step {peak.step:,.0f}, "
        f"and then to {run.end.mean:,.4g}. {kept}",
        "Try a lower learning_rate.",
    )


def runaway_values(run: Evidence) -> Words:
    gamma = run.gamma or 0
    horizon = 1 / (1 - gamma) if gamma < 1 else run.values("length").max(initial=0) or math.nan
    plausible = max(run.values("reward_size").max(initial=0) * horizon, abs(run.largest_reward))
    value = run.mean("value", LATE)
    if not 0 < 3 * plausible < abs(value) or run.has_paid_for_costs:
        return None
    earned = run.mean("earned_value", LATE)
    beside = "" if math.isnan(earned) else f", where {earned:,.4g} was really earned"
    if not run.settings.get("normalize_rewards"):
        advice = "Set normalize_rewards."
    else:
        advice = "Lower gamma or learning_rate." if run.settings["network"]["layer_norm"] else "Set network.layer_norm."
    return f"Values run away: they are {value:,.4g}{beside}, and these rewards allow about {plausible:,.3g}.", advice


def exploration_died(run: Evidence) -> Words:
    exploration = run.mean("exploration", 0.25)
    if not exploration < 0.01 or run.end is None or (run.contest and not run.is_stuck) or run.chooses_policy:
        return None
    best, lately = (run.values("max_return", start).max(initial=-math.inf) for start in (0, 0.25))
    progress = run.end.mean - run.starts[0].mean if run.starts else 0
    knew_better = best - lately > max(3 * run.end.deviation, progress / 2)
    if not (run.is_stuck or knew_better):
        return None
    setting = next((name for name in EXPLORATION_SETTINGS if name in run.settings), "the agent's exploration")
    beside = f" Early episodes reached {best:,.4g}, and later ones only {lately:,.4g}." if knew_better else ""
    return (
        f"Exploration died early: after the first quarter it was {exploration:.1%} of random play's.{beside}",
        f"Raise {setting}, or lower learning_rate.",
    )


def actions_at_bounds(run: Evidence) -> Words:
    """A bound is often the best action, so sitting at one is a fault only in a run that is stuck."""
    saturated, pinned = run.mean("saturated_actions", LATE), run.mean("pinned_actions", LATE)
    if not (saturated > 0.9 and run.is_stuck):
        return None
    side = ", at the same one whatever is observed" if pinned > PINNED else ""
    return (
        f"Actions sit at their bounds: {saturated:.0%} of the greedy policy's continuous actions do{side}.",
        "Widen the bounds if more would be better, and otherwise lower learning_rate.",
    )


def greedy_is_worse(run: Evidence) -> Words:
    if run.greedy is None or run.end is None or not run.starts or run.measure != "return" or run.chooses_policy:
        return None
    gain = abs(run.end.mean - run.starts[0].mean)
    if not (run.end.exceeds(run.greedy) and run.end.mean - run.greedy.mean > max(gain, run.end.deviation) / 2):
        return None
    return (
        f"The greedy policy scores {run.greedy.mean:,.4g}, far below the {run.end.mean:,.4g} of the one that trained.",
        "It may need randomness to leave states that look alike: show it more, add a memory, or use policy.sampled().",
    )


def needs_chance(run: Evidence) -> Words:
    greedy = run.greedy_contest
    if greedy is None or greedy.end is None or run.end is None or run.is_stuck:
        return None
    if not (run.end.exceeds(greedy.end) and greedy.end.mean < run.end.mean / 2):
        return None
    return (
        f"This game needs a mixed strategy: the {run.measure} is {run.end.mean:,.4g} for the sampled policy, and "
        f"{greedy.end.mean:,.4g} for the greedy one.",
        "Play with policy.sampled(), or --sampled.",
    )


def short_gamma(run: Evidence) -> Words:
    gamma, delay = run.gamma, run.reward_delay
    if gamma is None or not run.is_stuck or not delay >= 2:
        return None
    if (left := gamma ** (delay - 1)) > 0.1:
        return None
    return (
        f"gamma is too short for the delay of the rewards: they come after about {delay:,.0f} steps, and "
        f"{gamma:.4g} leaves {left:.2g} of them.",
        f"Try gamma={1 - float(f'{0.5 / delay:.1g}'):g}.",
    )


def dwarfed_rewards(run: Evidence) -> Words:
    typical = run.values("typical_reward")
    is_scaled_by_it = run.settings.get("normalize_rewards") and run.settings.get("reward_clip") == "none"
    if not is_scaled_by_it or not len(typical) or not -run.largest_reward > 1e5 * np.median(typical):
        return None
    return (
        f"A reward of {run.largest_reward:.3g} dwarfs the usual ones, of about {np.median(typical):.2g}, which "
        "learning then hardly sees.",
        "Mask the actions that it forbids, or set reward_clip.",
    )


def clipped_targets(run: Evidence) -> Words:
    if not (share := run.mean("clipped_targets", LATE)) > 0.05:
        return None
    return f"{share:.0%} of the targets lie beyond the atoms, and are cut off.", "Widen min_return and max_return."


def coarse_inputs(run: Evidence) -> Words:
    if run.spec is None or run.arrays is None:
        return None
    for index, leaf in enumerate(run.spec.observation.leaves):
        if leaf.dtype.itemsize <= 4 or f"observation.{index}.low" not in run.arrays:
            continue
        low, high = (run.arrays[f"observation.{index}.{end}"] for end in ("low", "high"))
        levels = (high - low) / np.spacing(np.abs(high))
        if (coarse := (levels < 16) & ((levels > 0) | (np.abs(high) > 2**24))).any():
            name = leaf.name_at(int(coarse.argmax()))
            return (
                f"{name} has a number that stays so near {high[coarse][0]:.7g} that 32 bits lose its changes.",
                "If they matter, subtract that offset in the environment.",
            )
    return None


def no_gain_over_the_log(run: Evidence) -> Words:
    if run.estimate is None or (gain := run.estimate.gain_over_log).low > 0:
        return None
    verdict = "earns less than" if gain.high < 0 else "is not shown to earn more than"
    return (
        f"The policy {verdict} the log's own decisions: its gain is {gain}.",
        "Keep the present way of deciding, and log more rows with every action in them, or more telling columns.",
    )


def single_action_is_better(run: Evidence) -> Words:
    if run.estimate is None or (gain := run.estimate.gain_over_best_action) is None or gain.high >= 0:
        return None
    return (
        f"Always choosing {run.estimate.best_action!r} earns more than the policy, whose gain over that is {gain}.",
        "Use that action, or learn again with fewer columns in the context.",
    )


FOREMOST = (*limits.FAILURES, losses.loses_to_baseline)
"""The findings that are always reported, and first."""
DECISIVE = (no_updates, no_reward, unchanged_policy)
"""The findings that explain all others. Only the first that applies is reported, after the foremost."""
CHECKS: tuple[Callable[[Evidence], Words], ...] = (
    losses.loses_to_constant,
    losses.loses_to_random_play,
    losses.no_better_than_untrained,
    limits.only_an_early_policy_met_limits,
    limits.stuck_far_within_limits,
    losses.no_gain_over_the_rule,
    no_progress,
    collapse,
    greedy_is_worse,
    needs_chance,
    runaway_values,
    exploration_died,
    actions_at_bounds,
    short_gamma,
    dwarfed_rewards,
    clipped_targets,
    coarse_inputs,
    no_gain_over_the_log,
    single_action_is_better,
)


def findings(run: Evidence) -> list[Finding]:
    if not run.rows:
        return []
    lost, decisive, others = (
        [Finding(check.__name__, *words) for check in each if (words := check(run))]
        for each in (FOREMOST, DECISIVE, CHECKS)
    )
    return lost + (decisive[:1] or others)


def remarks(run: Evidence) -> Iterator[str]:
    """Yields what is worth knowing beside the findings."""
    if run.verdict.outcome(CONSTANT) == "loses" and not losses.loses_to_constant(run):
        yield "The loss to the constant is no finding, since the policy nearly matches its action or its score."
    yield from limits.remarks(run)
    if not run.rows or run.is_stuck or run.rows[-1].get("policy_unchanged"):
        return
    found = findings(run)
    if not (run.has_improved or found or run.verdict.rivals or run.verdict.obstacle) and run.rows[-1]["episodes"]:
        yield "The run cannot tell whether its policy has improved. Score it with evaluate or `bellmax eval`."
    before, late = run.stretch(0.5, LATE), run.stretch(LATE, 1)
    if (run.has_improved or not run.started_from_a_policy) and run.is_rising and before and late:
        yield (
            f"The {run.measure} in training was still rising, from {before.mean:,.4g} in the third quarter to "
            f"{late.mean:,.4g} in the last. More steps may give a better policy."
        )
    if run.mean("pinned_actions", LATE) > PINNED:
        yield "The actions sit at the same bound whatever is observed. Widen the bounds if more would be better."


def what_was_checked(run: Evidence) -> str:
    """Says which findings the run had evidence for, since a run without any must not read as a success."""
    verdict = run.verdict
    rivals = [verdict.words[name] for name in verdict.rivals]
    checked = {
        f"a loss to {' or to '.join(rivals)}": rivals,
        "a loss to the log's own decisions or to a single action": run.estimate,
        "an unmet limit": run.constraints and run.delivery,
        "stalled or collapsed training": run.end and run.starts and not run.chooses_policy,
        "a greedy policy that is worse than the exploring one": run.end and run.greedy and not run.chooses_policy,
        "exploration that died early": run.end and len(run.values("exploration")) and not run.chooses_policy,
        "runaway values": len(run.values("value")) and not run.has_paid_for_costs,
        "rewards or inputs of unsuitable size": True,
    }
    listed = "; ".join(words for words, evidence in checked.items() if evidence)
    sentence = f"There is no finding. The run was checked for: {listed}."
    if not run.settings.get("verdict", True) and not verdict.comparison:
        return f"{sentence} The verdict is turned off, so nothing shows how good the policy is."
    if verdict.baseline or BASELINE in verdict.rivals:
        return sentence + " It has not shown that the policy beats the baseline." * (
            verdict.outcome(BASELINE) != "wins"
        )
    if run.estimate:
        return sentence
    return f"{sentence} That does not show that the policy beats your own rule, so give that as the baseline."

"""The findings that come from a run's verdict: the policy lost to something that needs no training."""

from bellmax.envs.rules import RANDOM
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.verdict import BASELINE, CONSTANT, POLICY, START

NEGLIGIBLE = 0.02
"""A difference counts as none if it is less than this share of the score, or of the lead over random play."""
NEGLIGIBLE_IF_PROVEN = 0.001
"""The share is this for a significant gain. Random play can be so bad that all gains look small beside its loss."""
Words = tuple[str, str] | None
"""A finding's verdict and advice, or None if the run does not have that problem."""


def loses_to_baseline(run: Evidence) -> Words:
    if not run.verdict.loses_fairly_to(BASELINE):
        return None
    return run.verdict.against(BASELINE), f"Keep the baseline for now. {_advice(run, BASELINE)}"


def no_gain_over_the_rule(run: Evidence) -> Words:
    if run.delivery is None or not run.delivery.is_imitation or run.delivery.unmet:
        return None
    if loses_to_baseline(run) or run.verdict.outcome(BASELINE) == "wins":
        return None
    return (
        f"Training found no policy that does better than the rule{' within the limits' * bool(run.constraints)}.",
        "Keep the rule, or train longer" + (", or allow a larger max_correction." if not run.delivery.step else "."),
    )


def loses_to_constant(run: Evidence) -> Words:
    """A policy that has learned the right constant may still miss it by a hair."""
    lead, score = run.verdict.lead_over(CONSTANT), run.verdict.score_of(CONSTANT) or 0
    if lead is None or lead.high >= 0 or -lead.value < NEGLIGIBLE * abs(score) or CONSTANT in run.verdict.acts_like:
        return None
    return run.verdict.against(CONSTANT), _advice(run, CONSTANT)


def loses_to_random_play(run: Evidence) -> Words:
    if not run.verdict.loses_fairly_to(RANDOM):
        return None
    return run.verdict.against(RANDOM), _advice(run, RANDOM)


def no_better_than_untrained(run: Evidence) -> Words:
    """The return in training can rise merely because exploration fades, while the greedy policy stays where it was."""
    verdict, lead = run.verdict, run.verdict.lead_over(START)
    if lead is None or run.started_from_a_policy or verdict.exceeds_limits(START):
        return None
    score, untrained = verdict.score_of(POLICY) or 0, verdict.score_of(START) or 0
    exploring = verdict.score_of(RANDOM) or next((each.mean for each in run.starts), score)
    share = NEGLIGIBLE_IF_PROVEN if lead.low > 0 else NEGLIGIBLE
    if START in verdict.acts_like and lead.value <= share * abs(score - exploring):
        return (
            f"The policy is no better than at step 0, and still takes nearly the same action: it scores {score:,.4g}, "
            f"and scored {untrained:,.4g} before it had learned anything.",
            "Unless that action is right, exploration has not found what pays more. Pay for progress toward the "
            "goal, lower the cost of acting, or start some episodes near the goal."
            + " Or set novelty_bonus=3, which explores whatever the rewards say."
            * ("novelty_bonus" in run.settings),
        )
    return (verdict.against(START), _advice(run, START)) if lead.high < 0 else None


def _advice(run: Evidence, rival: str) -> str:
    """Returns what to try, going by the likeliest cause of the loss."""
    uses, score = run.verdict.baseline_uses, run.verdict.score_of(rival) or 0
    network = run.settings.get("network")
    has_memory = isinstance(network, dict) and (network.get("memory") != "none" or network.get("frames") != 1)
    if run.is_offline:
        return "The data may lack better decisions, so collect more with varied actions, or try another agent."
    if run.started_from_a_rule and run.settings["max_correction"] == "none":
        remedy = _hidden_from_policy(uses, has_memory) or "Give it more imitation_steps."
        return (
            f"Even the imitation of the rule fell short. {remedy} Or keep the rule in the policy with max_correction."
        )
    if run.measure == "return" and run.end and run.greedy and run.end.mean > score and run.end.exceeds(run.greedy):
        return "With exploration the policy did better in training, so add a memory, or use policy.sampled()."
    if run.is_rising:
        return "The return in training was still rising, so train longer."
    if not run.has_improved:
        return "Training shows no progress, so check the learning_rate and the observation, or train much longer."
    usual = "Training has levelled off, so try another agent, or search for better settings with `bellmax tune`."
    return _hidden_from_policy(uses, has_memory) or usual


def _hidden_from_policy(uses: tuple[str, ...], has_memory: bool) -> str | None:
    if reads := [f"{name}=" for name in uses if name != "state"]:
        return f"It reads {' and '.join(reads)}, which the policy never sees, so put what it uses in the observation."
    if "state" in uses and not has_memory:
        return 'It remembers earlier steps and the policy does not, so try Network(memory="gru") or Network(frames=4).'
    return None

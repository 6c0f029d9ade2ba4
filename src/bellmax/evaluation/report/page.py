"""Plays what a report needs, and puts its page together."""

import dataclasses
import functools
import importlib.resources
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bellmax.acting.collectors import MAX_EPISODE_STEPS
from bellmax.acting.rules import Player, player_of
from bellmax.data import experience
from bellmax.envs.rules import RANDOM, Rule
from bellmax.envs.source import Env
from bellmax.errors import BellmaxError, import_extra, kept_warnings, warn
from bellmax.evaluation import limits
from bellmax.evaluation.comparisons import COMPARED_EPISODES, Comparison, compared
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.findings import Finding, findings, remarks, what_was_checked
from bellmax.evaluation.judge import unused_seed, uses_of
from bellmax.evaluation.report import sections
from bellmax.evaluation.report.inputs import Probe, inputs_of
from bellmax.evaluation.report.sections import Section
from bellmax.evaluation.scores import Playing
from bellmax.evaluation.traces import traces_of
from bellmax.evaluation.verdict import BASELINE, POLICY, Verdict
from bellmax.games.batch import SELF, Games
from bellmax.policies.engine import PolicyEngine
from bellmax.settings import Natural, checked
from bellmax.settings.tags import CODE
from bellmax.storage import files
from bellmax.tables.data import LogRows
from bellmax.tables.log import Log, decisions_of

ENDLESS_LIMIT = 1_000
"""Where the run found that episodes do not end, the report cuts them after this many steps."""
PROBED_STEPS = 2_000
"""The policy is questioned in a sample of the states of about this many steps."""
HEADLINES = {
    "wins": "The policy beats {}.",
    "loses": "The policy loses to {}.",
    "ties": "The policy scores the same as {}.",
    "undecided": "These episodes cannot tell whether the policy beats {}.",
}
Headline = tuple[str, str]
"""A sentence, and the outcome that colours it."""


class Subject(NamedTuple):
    """What a report can use beside the run's evidence."""

    title: str
    policy: PolicyEngine | None = None
    env: Env | None = None
    baseline: Any = None
    log: Log | None = None
    workers: int = 0
    obstacle: str = "The run has no environment to play in."
    """Why the policy cannot be played, if it cannot."""


def write_report(
    path: Path, subject: Subject, run: Evidence, episodes: int | None, vary: Mapping[str, Any], **options: Any
) -> str:
    """Writes the page, and returns its headline. `options` are further arguments of `compare`."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise BellmaxError(f"A report is an HTML file, so its name must end in .html, and {path} does not.")
    template = _template()
    stored, notes = run.verdict, []
    if (episodes := checked(episodes, Natural | None, "episodes")) is None:
        episodes = max(COMPARED_EPISODES, len(stored.comparison.seeds) if stored.comparison else 0)
    if stored.has_endless_episodes and not options.get("max_episode_steps"):
        options["max_episode_steps"] = ENDLESS_LIMIT
    if subject.policy and subject.env and episodes:
        options = {"episodes": episodes, "seed": unused_seed(run.settings), "workers": subject.workers, **options}
        with kept_warnings() as messages:  # The page's reader must see them too.
            verdict, parts = _played(subject, run, Playing(**options), vary)
        for message in dict.fromkeys(messages):
            warn(message)
            notes.append(f"Warning: {message}")
        notes += [f"Episodes were cut after {limit:,} steps."] if (limit := options.get("max_episode_steps")) else []
    elif vary:
        raise BellmaxError(f"vary needs to play the policy. {subject.obstacle if episodes else 'Ask for episodes.'}")
    else:
        verdict = stored
        parts = _unplayed(subject, run, subject.obstacle if episodes else "No episodes were asked for.")
    if run.steps < run.settings["steps"]:
        notes.append(f"The run has not reached its {run.settings['steps']:,} steps.")
    judged = dataclasses.replace(run, verdict=verdict)
    found = _findings(run, judged)
    (headline, outcome), sentences = _headline(judged), [*_sentences(judged, stored), *notes, *remarks(judged)]
    page = template.render(
        title=subject.title,
        steps=f"{run.steps:,.0f}",
        headline=headline,
        outcome="undecided" if found and outcome == "wins" else outcome,
        sentences=sentences + [what_was_checked(judged)] * (not found),
        findings=found,
        sections=[sections.learning(judged), *([sections.limits(judged)] if run.constraints else []), *parts],
    )
    with files.replacing(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="backslashreplace")
    return headline


def _template() -> Any:
    import_extra("matplotlib", "plot")
    text = importlib.resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return import_extra("jinja2", "plot").Template(text, autoescape=True, trim_blocks=True, lstrip_blocks=True)


def _played(
    subject: Subject, run: Evidence, playing: Playing, vary: Mapping[str, Any]
) -> tuple[Verdict, list[Section]]:
    """Returns a new verdict and the sections. A baseline that cannot be played again keeps the run's own verdict."""
    assert subject.policy is not None
    rival = RANDOM if subject.baseline is None else BASELINE
    players = {
        POLICY: subject.policy,
        rival: player_of(RANDOM if rival == RANDOM else subject.baseline, "The baseline"),
    }
    result = compared(players, subject.env, playing, vary)
    name = None if rival == RANDOM else _name_of(subject.baseline, players[rival])
    verdict = Verdict(result, baseline=name, baseline_uses=uses_of(players[rival]))
    parts = [sections.comparison(result, rival), *([sections.variations(result, rival)] if vary else [])]
    if rival == RANDOM and run.verdict.comparison and BASELINE in run.verdict.rivals:
        verdict, parts[0] = run.verdict, sections.comparison(run.verdict.comparison, BASELINE)
        parts[0].paragraphs.append(
            "These are the episodes that ended the run. Its baseline was Python code, which no file holds, so random "
            "play takes its place in the parts below."
        )
    return verdict, parts + _close_ups(subject.policy, players, subject.env, playing, result)


def _name_of(given: Any, player: Player) -> str:
    return player.name if isinstance(player, Rule) else str(given)


def _close_ups(
    policy: PolicyEngine, players: Mapping[str, Player], env: Any, playing: Playing, result: Comparison
) -> list[Section]:
    gaps = np.subtract(*result.returns.values())
    number, limit = int(np.argsort(gaps, kind="stable")[len(gaps) // 2]), playing.max_episode_steps or MAX_EPISODE_STEPS
    others = range(min(int(PROBED_STEPS // max(result.evaluations[POLICY].lengths.mean(), 1)), playing.episodes))
    traces, met = {}, []
    for name, player in players.items():
        with dataclasses.replace(playing, episodes=1).opened(env) as envs:
            opponent = playing.opponent or ((envs.default_opponent or SELF) if isinstance(envs, Games) else None)
            play = functools.partial(traces_of, player, envs, playing.seed, limit=limit, opponent=opponent)
            traces[name] = play(number)
            met += [each for other in others for each in play(other)] if name == POLICY else []
    if not all(traces.values()):
        return [Section("One episode", ["This part is left out, because the game ended before the policy's turn."])]
    about = (
        f"This is the episode in which the policy's lead was the median one. Its seed is {result.seeds[number]}."
        + " It shows the turns of one seat." * bool(envs.seats)
    )
    firsts = {name: each[0] for name, each in traces.items()}
    if policy.function.rule:
        reason = "How the action depends on the inputs is left out, because that is mostly up to the rule."
        return [sections.episode(envs.spec, firsts, {}, about), Section("What is left out", [reason])]
    probe = Probe(policy, envs.spec, experience.concatenated([each.steps for each in (*traces[POLICY], *met)]))
    shares = {each.name: probe.importance(each) for each in inputs_of(envs.spec)}
    shown = sections.episode(envs.spec, firsts, shares, about)
    return [shown, sections.responses(probe, shares), sections.importance(probe, shares)]


def _unplayed(subject: Subject, run: Evidence, obstacle: str) -> list[Section]:
    parts, verdict = [], run.verdict
    if verdict.comparison:
        parts.append(sections.comparison(verdict.comparison, verdict.main_rival))
    if subject.policy is None or subject.log is None:
        return [*parts, Section("What is left out", [f"Nothing here shows how the policy acts. {obstacle}"])]
    rows = LogRows(decisions_of(subject.log), subject.policy.function.model.spec.env)
    steps = dataclasses.replace(rows.spec.blank_step((rows.count,)), observation=rows.observation)
    steps.mask = None if rows.legal is None else np.packbits(rows.legal, axis=-1)
    probe = Probe(subject.policy, rows.spec, steps)
    shares = {each.name: probe.importance(each) for each in inputs_of(rows.spec)}
    no_episodes = Section("What is left out", ["A table has no episodes to show, and no simulator to compare in."])
    return [*parts, sections.responses(probe, shares), sections.importance(probe, shares), no_episodes]


def _findings(stored: Evidence, judged: Evidence) -> list[Finding]:
    """Returns the findings of the new episodes, and the run's own about the rivals that did not play again."""
    found = {each.name: each for each in findings(judged)}
    earlier = (
        each
        for each in findings(stored)
        if each.name in ("loses_to_constant", "no_better_than_untrained", "no_progress")
    )
    return list(({each.name: each for each in earlier} | found).values())


def _headline(run: Evidence) -> Headline:
    if any(check(run) for check in limits.FAILURES):
        return "The policy is not shown to meet its limits.", "loses"
    if run.verdict.outcome(BASELINE) == "loses" and run.verdict.exceeds_limits(BASELINE):
        return "The policy earns less than the baseline, but the baseline breaks a limit.", "undecided"
    if rival := run.verdict.main_rival:
        outcome = str(run.verdict.outcome(rival))
        sentence = HEADLINES[outcome].format(run.verdict.words[rival])
        if rival == BASELINE:
            return sentence, outcome
        return f"{sentence} It was not compared with a rule.", "undecided" if outcome == "wins" else outcome
    if run.estimate:
        gain = run.estimate.gain_over_log
        outcome = "wins" if gain.low > 0 else "loses" if gain.high < 0 else "undecided"
        return HEADLINES[outcome].format("the log's own decisions").replace("episodes", "rows"), outcome
    return "The run cannot tell how good its policy is.", "undecided"


def _sentences(run: Evidence, stored: Verdict) -> Iterator[str]:
    verdict = run.verdict
    yield from run.delivery.in_words(run.steps) if run.delivery else ()
    yield from verdict.in_words()
    yield from [f"The baseline is {verdict.baseline}."] * (verdict.baseline not in (None, CODE))
    if verdict.comparison and (rival := verdict.main_rival):
        labels = [each.label for each in verdict.comparison.reversals(POLICY, rival)]
        yield from [f"The order of the two reverses with {'; '.join(labels)}."] if labels else []
    for rival in (name for name in stored.rivals if name not in verdict.rivals):
        yield f"From the episodes that ended the run: {stored.against(rival)}"
    yield from run.estimate.in_words() if run.estimate else ()

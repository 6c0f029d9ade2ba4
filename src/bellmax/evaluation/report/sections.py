"""The parts of a report, as text, tables and pictures. A part that cannot be shown says why."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bellmax.acting.episodes import COST
from bellmax.constraints.controller import PRICE
from bellmax.data import spaces
from bellmax.data.masks import is_discrete
from bellmax.data.sets import leaves_by_path
from bellmax.data.specs import EnvSpec
from bellmax.evaluation.comparisons import Comparison
from bellmax.evaluation.curves import baseline_level, curves, limit_level
from bellmax.evaluation.evidence import Evidence
from bellmax.evaluation.report import pictures
from bellmax.evaluation.report.inputs import WIDEST_ARRAY, Input, Probe, inputs_of
from bellmax.evaluation.report.pictures import Picture
from bellmax.evaluation.traces import Trace, name_of, series_of
from bellmax.evaluation.verdict import BASELINE, POLICY
from bellmax.games import outcomes
from bellmax.maths.intervals import in_digits
from bellmax.settings.tables import listed

MOST_SERIES, MOST_ACTIONS, MOST_RESPONSES, MOST_BARS, MOST_OPTIONS = 9, 3, 6, 20, 12
SMALLEST_IMAGE = 5
OUTCOMES = {"wins": "better", "loses": "worse", "ties": "the same", "undecided": "cannot tell"}


@dataclass
class Section:
    title: str
    paragraphs: list[str] = field(default_factory=list)
    tables: list[list[list[str]]] = field(default_factory=list)
    """The first row of each table holds its headings."""
    bars: dict[str, float] = field(default_factory=dict)
    pictures: list[Picture] = field(default_factory=list)


def learning(run: Evidence) -> Section:
    """In zero-sum self-play, only the margin over an opponent shows progress."""
    section, logged = Section("Learning"), {name for row in run.rows for name in row}
    suffix = "margin" if run.contest else "return"
    captions = {} if run.contest else {"return": "The return of training episodes, which include exploration."}
    for name in (f"{each['name']}_{suffix}" for each in listed(run.settings.get("evaluate"))):
        captions[name] = f"The metric {name}, from evaluations during the run."
    if not logged & captions.keys():
        stand_ins = [name for name in ("reward", "value_loss", "policy_loss") if name in logged]
        captions = {name: f"The metric {name}. The run has no returns of episodes to show." for name in stand_ins[:1]}
    for name in (name for name in captions if name in logged):
        steps, values = curves([run.rows], name)
        section.pictures.append(pictures.curve(captions[name], steps, values[0], baseline_level(run.verdict, name)))
    if not section.pictures:
        section.paragraphs.append("This part is left out, because the run logged nothing that shows its progress.")
    return section


def limits(run: Evidence) -> Section:
    """Shows each cost against its limit, how often training exceeded that, and what the limit costs in return."""
    section, played = Section("Limits"), run.verdict.comparison
    results = {
        name: each for name, each in (played.evaluations if played else {}).items() if name in (POLICY, BASELINE)
    }
    rows = [["Cost", "Limit", *results, "Training episodes that broke it", "Price"]]
    for key, constraint in run.constraints.items():
        costs = [f"{each.cost(key)}: {'broken' if key in each.exceeded else 'met'}" for each in results.values()]
        share, price = run.violations(key), run.settled_price(key)
        figures = [
            "unknown" if math.isnan(share) else f"{share:.1%}",
            "not settled" if price is None else in_digits(price, 2),
        ]
        rows.append([key, f"{constraint.bound} {constraint.period}", *costs, *figures])
        captions = {
            COST: f"{key} {constraint.period} in training, which includes exploration.",
            f"greedy_{COST}": f"{key} {constraint.period} under the greedy policy, in a few episodes each time.",
            PRICE: f"The price of the limit on {key}.",
        }
        for name, caption in ((kind + key, caption) for kind, caption in captions.items()):
            if len(run.values(name)):
                steps, values = curves([run.rows], name)
                levels = baseline_level(run.verdict, name), limit_level(run.constraints, name)
                section.pictures.append(pictures.curve(caption, steps, values[0], *levels))
    section.tables.append(rows)
    section.paragraphs.append(
        "A limit's price is about how much an episode's return would rise if the limit were looser by 1, in its own "
        "units. It is the mean over the last quarter of training, and 0 for a limit that does not bind."
    )
    return section


def comparison(result: Comparison, rival: str | None) -> Section:
    names = [POLICY, *filter(None, [rival])]
    section = Section("The comparison", list(result.notes))
    rows = [["Mean", *names, *["difference"] * bool(rival)]]
    for metric, words in ({"return": "return", "length": "length"} | result.info_metrics).items():
        gap = [str(result.difference(POLICY, rival, metric))] if rival else []
        rows.append([words, *(in_digits(result.mean(name, metric).value) for name in names), *gap])
    section.tables.append(rows)
    for name in names:
        if table := result.evaluations[name].outcomes:
            section.paragraphs.append(f"For the {name}: {outcomes.in_words(table)}.")
    if rival is None:
        return section
    wins, count = np.count_nonzero(result.returns[POLICY] > result.returns[rival]), len(result.seeds)
    section.paragraphs.insert(
        0, f"Both played the same {count:,} episodes, and the policy did better in {wins:,} of them."
    )
    caption = "The return of each episode. The policy did better in those above the line."
    section.pictures.append(pictures.pairs(caption, {name: result.returns[name] for name in names}))
    return section


def variations(result: Comparison, rival: str) -> Section:
    section = Section(
        "Under other conditions", ["The comparison was repeated with other arguments of the environment."]
    )
    every = {"as trained": result} | {each.label: each.comparison for each in result.variations}
    rows = [["Arguments", "The policy is", POLICY, rival, "difference"]]
    for label, each in every.items():
        means = [in_digits(each.mean(name).value) for name in (POLICY, rival)]
        section.paragraphs += [f"With {label}: {line}" for line in each.costs_in_words() if each is not result]
        rows.append([label, OUTCOMES[each.outcome(POLICY, rival)], *means, str(each.difference(POLICY, rival))])
        section.paragraphs += [f"With {label}: {note}" for note in each.notes]
    section.tables.append(rows)
    by_label = {label: each.difference(POLICY, rival) for label, each in every.items()}
    section.pictures.append(pictures.leads("The policy's lead in return, with its 95% interval.", by_label))
    return section


def episode(spec: EnvSpec, traces: Mapping[str, Trace], importance: Mapping[str, float], about: str) -> Section:
    """Shows the actions and rewards, and the inputs that matter most."""
    section = Section("One episode", [about])

    def series(trace: Trace) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        results = dict(list(series_of(spec.action, trace.action, WIDEST_ARRAY))[: 2 * MOST_ACTIONS])
        results |= {"reward": trace.reward, "return so far": trace.reward.cumsum(dtype=float)}
        results |= {f'info["{key}"]': values for key, values in trace.info.items()}
        in_sets = tuple(leaves_by_path(spec.observation)[path].name for path in spec.counts)
        seen = series_of(spec.observation, trace.steps.observation, WIDEST_ARRAY)
        inputs = {name: values for name, values in seen if not name.startswith(in_sets)}
        present = spec.present(trace.steps.observation, 1)
        return results | {f"entities in {path}": flags.sum(-1) for path, flags in present.items()}, inputs

    every = {name: series(trace) for name, trace in traces.items()}
    results, inputs = every[POLICY]
    shown = set(sorted(inputs, key=lambda name: -importance.get(name, 0))[:MOST_SERIES])
    for name in (*results, *(name for name in inputs if name in shown)):
        section.pictures.append(
            pictures.over_time(name, {who: (own | seen)[name] for who, (own, seen) in every.items()})
        )
    if len(inputs) > len(shown):
        section.paragraphs.append(f"Of {len(inputs):,} observed numbers, the {len(shown)} that matter most are shown.")
    for path, leaf in leaves_by_path(spec.observation).items():
        if path not in spec.counts and leaf.size > WIDEST_ARRAY:
            strips = list(_film_strips(spec, path, traces))
            section.pictures += strips
            section.paragraphs += [] if strips else [f"{leaf.name} is left out, because it has {leaf.size:,} numbers."]
    section.paragraphs += [f"Of the set {path}, only the number of entities is shown." for path in spec.rows]
    return section


def _film_strips(spec: EnvSpec, path: str, traces: Mapping[str, Trace]) -> Iterator[Picture]:
    leaf = leaves_by_path(spec.observation)[path]
    if len(leaf.shape) not in (2, 3) or sorted(leaf.shape)[-2] < SMALLEST_IMAGE:
        return
    for name, trace in traces.items():
        images = dict(spaces.pairs(spec.observation, trace.steps.observation))[leaf]
        is_channels_first = len(leaf.shape) == 3 and leaf.shape[0] < min(leaf.shape[1:])
        images = np.moveaxis(images, 1, -1) if is_channels_first else images.reshape(*images.shape[:3], -1)
        yield pictures.film_strip(f"{leaf.name}, as the {name} saw it", images)


def importance(probe: Probe, shares: Mapping[str, float]) -> Section:
    section = Section("Which inputs matter")
    if len(shares) < 2:
        section.paragraphs.append(
            "This part is left out, because the observation is a single input, such as one image."
        )
        return section
    layout = probe.spec.layout
    measures = ["the share of its discrete actions that changed"] * bool(layout.sizes)
    measures += ["the mean change of its continuous actions, as a share of their range"] * bool(layout.amounts)
    section.paragraphs.append(
        "Each input in turn was shuffled among states that the policy met. "
        f"The figure is {', together with '.join(measures)}. It shows what the policy relies on, "
        "which need not be what causes the reward."
        + " Only the present value was changed, and not what the policy remembers of earlier steps."
        * probe.has_memory
    )
    section.bars = dict(sorted(shares.items(), key=lambda pair: -pair[1])[:MOST_BARS])
    if len(shares) > MOST_BARS:
        section.paragraphs.append(f"These are the {MOST_BARS} that matter most, of {len(shares):,}.")
    return section


def responses(probe: Probe, shares: Mapping[str, float]) -> Section:
    spec, section = probe.spec, Section("How the action responds")
    numbers = sorted((each for each in inputs_of(spec) if each.is_number), key=lambda each: -shares[each.name])
    if not numbers or any(part.among for part in spec.options.parts):
        cause = "the action picks an entity of a set" if numbers or spec.sets else "no input is a single number"
        section.paragraphs.append(f"This part is left out, because {cause}.")
        return section
    section.paragraphs.append(
        "One input is set to each value along the horizontal axis, in many states that the policy met. Bars show how "
        "often it then takes each action. A line shows its mean action, in a band that holds four states in five."
    )
    elements = sum(leaf.size for leaf in spec.action.leaves)
    if len(numbers) > MOST_RESPONSES:
        section.paragraphs.append(f"Of {len(numbers):,} inputs, the {MOST_RESPONSES} that matter most are shown.")
    if elements > MOST_ACTIONS:
        section.paragraphs.append(f"Of the action's {elements:,} elements, the first {MOST_ACTIONS} are shown.")
    for each in numbers[:MOST_RESPONSES]:
        section.pictures += _responses_to(probe, each)
    return section


def _responses_to(probe: Probe, given: Input) -> Sequence[Picture]:
    spec, response, drawn = probe.spec, probe.response(given), list[Picture]()
    for leaf, values in spaces.pairs(spec.action, spec.layout.decode(response.actions, np)):
        for index in list(np.ndindex(leaf.shape))[: MOST_ACTIONS - len(drawn)]:
            caption, actions = f"{name_of(leaf, index)} against {given.name}", values[..., *index]
            low, high = (int(np.nan_to_num(end[index])) if is_discrete(leaf) else 0 for end in leaf.bounds)
            if is_discrete(leaf) and (spec.table or len(np.unique(actions)) <= MOST_OPTIONS):
                names = list(map(str, spec.table.actions if spec.table else range(low, high + 1)))
                drawn.append(pictures.discrete_response(caption, response, actions - low, names))
            else:
                drawn.append(pictures.continuous_response(caption, response, actions))
    return drawn

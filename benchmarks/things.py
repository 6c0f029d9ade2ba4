"""Trains stock PPO on the examples that choose among things, and writes their rows beside rules and optima."""

import argparse
import itertools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from learning import FIRST_SEED, PAGE, ROOT, RUNS, Row, trained
from matplotlib.figure import Figure
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse.csgraph import connected_components
from tables import write_row

import bellmax as bx
from bellmax.storage.folder import RunFolder

sys.path.append(str(ROOT / "examples"))
import job_shop
import knapsack
import salesman

INSTANCES = range(5_000, 5_200)


def best_packing(env: knapsack.Knapsack) -> float:
    fits = LinearConstraint(env.weights, ub=env.room)
    return -milp(-env.values, constraints=fits, integrality=1, bounds=Bounds(0, 1), options={"mip_rel_gap": 0}).fun


def best_schedule(env: job_shop.JobShop) -> float:
    """Manne's (1960) program: a start for each operation, an order for each two rivals, and last the makespan."""
    times, machines = env.times.ravel(), env.machines.ravel()
    rivals = [pair for pair in itertools.combinations(range(len(times)), 2) if len(set(machines[list(pair)])) == 1]
    unit, long = np.eye(len(times) + len(rivals) + 1), times.sum()
    following = [-1 if (each + 1) % env.shape[1] == 0 else each + 1 for each in range(len(times))]
    rules = [(unit[later] - unit[each], times[each]) for each, later in enumerate(following)]
    for order, (one, other) in zip(unit[len(times) :], rivals, strict=False):
        rules.append((unit[other] - unit[one] + long * order, times[one]))
        rules.append((unit[one] - unit[other] - long * order, times[other] - long))
    is_order = unit[len(times) : -1].sum(0)
    rows, least = map(np.array, zip(*rules, strict=True))
    bounds = Bounds(0, np.where(is_order, 1, long))
    options = {"presolve": False}  # With it, HiGHS fails on an instance.
    constraints = LinearConstraint(rows, least)
    return -milp(unit[-1], constraints=constraints, integrality=is_order, bounds=bounds, options=options).fun


def best_tour(env: salesman.Salesman) -> float:
    """Two roads at each city, and a cut for each smaller loop that turns up (Dantzig et al. 1954)."""
    roads = np.array(list(itertools.combinations(range(env.count), 2)))
    rules = [LinearConstraint((roads == np.arange(env.count)[:, None, None]).any(-1), 2, 2)]
    while True:
        found = milp(env.distances[tuple(roads.T)], constraints=rules, integrality=1, bounds=Bounds(0, 1))
        taken = np.zeros((env.count, env.count))
        taken[tuple(roads[found.x > 0.5].T)] = 1
        count, loops = connected_components(taken, directed=False)
        if count == 1:
            return -found.fun
        rules += [
            LinearConstraint((loops[roads] == loop).all(1), ub=(loops == loop).sum() - 1) for loop in range(count)
        ]


class Task(NamedTuple):
    row: Row
    rules: dict[str, Callable[[Any], int]]
    optimum: Callable[[Any], float]


DISPATCHING = {
    "most work left": lambda env: env.dispatch(env.job_work),
    "most operations left": lambda env: env.dispatch(-env.stage),
    "shortest first": lambda env: env.dispatch(-env.times[env.job, env.stage]),
}
TASKS = {
    "knapsack": Task(
        Row(bx.PPO(), knapsack.declared(), 300_000), {"best ratio": knapsack.Knapsack.best_ratio}, best_packing
    ),
    "job-shop": Task(Row(bx.PPO(), job_shop.declared(), 1_500_000, seeds=1), DISPATCHING, best_schedule),
    "salesman": Task(
        Row(bx.PPO(), salesman.declared(), 3_000_000, seeds=2), {"nearest": salesman.Salesman.nearest}, best_tour
    ),
}


def played(env: Any, decide: Callable[[Any], int], seed: int) -> float:
    (observation, _), total, ended = env.reset(seed=seed), 0.0, False
    while not ended:
        observation, reward, ended, _, _ = env.step(decide(observation))
        total += reward
    return total


def cells(name: str, task: Task) -> list[str]:
    env = task.row.env.builder()()

    def mean(decide: Callable[[Any], int]) -> float:
        return float(np.mean([played(env, decide, seed) for seed in INSTANCES]))

    def score(policy: bx.Policy, _: int) -> float:
        return mean(lambda seen: policy.act(seen, mask=env.action_masks() if policy.spec.masked else None)[0])

    def optimum(seed: int) -> float:
        env.reset(seed=seed)
        return task.optimum(env)

    scores, minutes = trained(name, task.row, score)
    rules = {words: mean(lambda _, rule=rule: rule(env)) for words, rule in task.rules.items()}
    best_rule = max(rules, key=rules.__getitem__)
    best = np.mean(list(map(optimum, INSTANCES)))

    def with_gap(value: float) -> str:
        return f"{abs(value):.4g} ({abs(value / best - 1):.1%})"

    ours = f"**{with_gap(np.mean(scores))}**"
    return [
        ours,
        ", ".join(f"{abs(each):.4g}" for each in scores),
        minutes,
        f"{with_gap(rules[best_rule])}, {best_rule}",
        f"{abs(best):.4g}",
    ]


def draw_a_tour() -> None:
    """The first instance, by the policy of the first seed and by the rule."""
    policy, env = bx.load_policy(RunFolder(RUNS / "salesman").of_seed(FIRST_SEED).path), salesman.Salesman()
    deciders = {"Trained policy": lambda seen: policy.act(seen)[0], "Nearest city first": lambda _: env.nearest()}
    figure = Figure((7, 3.7), layout="constrained")
    for panel, (name, decide) in zip(figure.subplots(1, 2), deciders.items(), strict=True):
        length = -played(env, decide, INSTANCES[0])
        panel.plot(*env.cities[[*env.tour, 0]].T, "o-")
        panel.plot(*env.cities[0], "ks", markersize=9)
        panel.set(title=f"{name}: {length:.2f}", aspect="equal", xticks=[], yticks=[])
    figure.savefig(ROOT / "docs/tour.png", dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(TASKS)}; default: all")
    for name in parser.parse_args().rows or TASKS:
        write_row(PAGE, "things", name, [f"{TASKS[name].row.steps:,}", *cells(name, TASKS[name])])
        if name == "salesman":
            draw_a_tour()

"""Searches with trained policies and with rules, and writes their rows beside CP-SAT's. Run it on one core.

Each result is kept in a file, so an interrupted row goes on where it was.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from judges import blocker, searcher
from learning import FIRST_SEED, PAGE, ROOT, RUNS, Row, trained
from matplotlib.figure import Figure
from run import python_of
from self_play import FIRST_SEED as FIRST_GAME_SEED
from self_play import FOUR
from tables import write_row
from things import INSTANCES, best_schedule, best_tour

import bellmax as bx
from bellmax.storage.folder import RunFolder

sys.path.append(str(ROOT / "examples"))
import dispatcher
import job_shop
import salesman

GAMES, STEPS_PER_MOVE = 100, 200
SHOP = Row(bx.PPO(), dispatcher.declared(), 1_500_000)


class Case(NamedTuple):
    reset: dict[str, Any]
    """The seed or options that start the instance."""
    description: dict[str, Any]
    """The instance as CP-SAT takes it."""
    optimum: float


def kept(name: str, compute: Callable[[], Any]) -> Any:
    path = RUNS / "search" / f"{name}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_text())


def ask_solver(**request: Any) -> Any:
    command = [python_of("instances" if "names" in request else "solver"), ROOT / "benchmarks/contenders/cp_sat.py"]
    return json.loads(subprocess.check_output(command, input=json.dumps(request), text=True))


def tours() -> list[Case]:
    env, cases = salesman.Salesman(), []
    for seed in INSTANCES:
        env.reset(seed=seed)
        cases.append(Case({"seed": seed}, {"cities": env.cities.tolist()}, -best_tour(env)))
    return cases


def small_shops() -> list[Case]:
    env, cases = job_shop.JobShop(), []
    for seed in INSTANCES[:30]:
        env.reset(seed=seed)  # Both examples draw the same shop from a seed.
        description = {"times": env.times.tolist(), "machines": env.machines.tolist()}
        cases.append(Case({"seed": seed}, description, round(-best_schedule(env))))
    return cases


def published_shops(*names: str) -> list[Case]:
    shops = ask_solver(names=names)
    return [Case({"options": shop}, shop, optimum) for optimum, shop in ((each.pop("optimum"), each) for each in shops)]


class Task(NamedTuple):
    training: str
    row: Row
    env: bx.Env
    cases: Callable[[], list[Case]]
    steps: int
    rule: Callable[..., Any]


LAWRENCE = functools.partial(published_shops, *(f"la{number}" for number in range(16, 21)))
TAILLARD = functools.partial(published_shops, *(f"ta{number:02}" for number in range(1, 11)))
TOUR = Row(bx.PPO(), salesman.declared(), 3_000_000)
RULE = dispatcher.most_work_left
TASKS = {
    "salesman": Task("salesman", TOUR, TOUR.env, tours, 3_000, lambda env: env.nearest()),
    "shop-6x6": Task("dispatcher", SHOP, dispatcher.declared(6, 6), small_shops, 30_000, RULE),
    "la16-la20": Task("dispatcher", SHOP, SHOP.env, LAWRENCE, 200_000, RULE),
    "ta01-ta10": Task("dispatcher", SHOP._replace(seeds=2), dispatcher.declared(15, 15), TAILLARD, 1_000_000, RULE),
}


def searched(name: str, cases: list[Case], guide: Any, label: Any) -> np.ndarray:
    """Returns the cost with search and without, the seconds and the simulator's share, for each instance."""

    def solve(case: Case) -> list[float]:
        found = bx.solve(guide, TASKS[name].env, steps=TASKS[name].steps, progress=False, **case.reset)
        return [-found.episode_return, -found.policy_return, found.seconds, found.simulator_share]

    return np.array([kept(f"{name}/{label}/{i}", functools.partial(solve, case)) for i, case in enumerate(cases)])


def cells(name: str) -> list[str]:
    task = TASKS[name]
    cases = [Case(*each) for each in kept(f"{name}/cases", task.cases)]

    def gap(costs: Any) -> str:
        return f"{100 * max(np.mean(np.asarray(costs) / [case.optimum for case in cases] - 1), 0):.2f}%"

    ours = np.array(trained(task.training, task.row, functools.partial(searched, name, cases))[0])
    rule = searched(name, cases, task.rule, "rule")
    seconds, share = np.median(ours[..., 2]), np.median(ours[..., 3])
    requests = (functools.partial(ask_solver, instance=case.description, seconds=seconds) for case in cases)
    solver = [kept(f"{name}/cp-sat/{number}", request) for number, request in enumerate(requests)]
    proven = f"{sum(each['is_proven'] for each in solver)} of {len(cases)} proven"
    return [
        f"{task.steps:,}",
        f"**{gap(ours[..., 0])}** ({', '.join(gap(each[:, 0]) for each in ours)})",
        gap(ours[..., 1]),
        f"{gap(rule[:, 0])}, alone {gap(rule[:, 1])}",
        f"{seconds:.3g} s, {share:.0%}",
        f"{gap([each['cost'] for each in solver])} in {np.mean([each['seconds'] for each in solver]):.2g} s, {proven}",
    ]


def game_cells(game: str) -> list[str]:
    def won(player: Any, label: str) -> list[float]:
        def play() -> list[float]:
            started, result = time.perf_counter(), bx.evaluate(player, game, opponent=searcher(4), episodes=GAMES)
            return [np.mean(result.returns > 0), (time.perf_counter() - started) / result.lengths.sum()]

        return kept(f"{game}/{label}", play)

    def with_and_without(guide: Any, label: Any) -> list[float]:
        search = bx.Search(guide, steps=STEPS_PER_MOVE, fully_observed=True)
        (share, seconds), (alone, others) = won(search, f"{label}-search"), won(guide, f"{label}-alone")
        return [share, alone, seconds - others]

    row = Row(bx.PPO(), "pgx/connect_four", 3_000_000, first_seed=FIRST_GAME_SEED)
    ours, rule = np.array(trained("ppo-connect-four", row, with_and_without)[0]), with_and_without(blocker(), "rule")
    return [
        f"**{ours[:, 0].mean():.0%}** ({', '.join(f'{each:.0%}' for each in ours[:, 0])})",
        f"{ours[:, 1].mean():.0%}",
        f"{rule[0]:.0%}, alone {rule[1]:.0%}",
        f"{1000 * np.median(ours[:, 2]):.0f} ms",
    ]


def draw_a_schedule() -> None:
    """Lawrence's la16, by the policy of the first seed alone and with search."""
    policy, (case, *_) = bx.load_policy(RunFolder(RUNS / "dispatcher").of_seed(FIRST_SEED).path), LAWRENCE()
    figure, env = Figure((8, 5), layout="constrained"), dispatcher.Dispatcher()
    budgets = {"The policy alone": 100, "With 200,000 steps of search": 200_000}
    for panel, (title, steps) in zip(figure.subplots(2, sharex=True), budgets.items(), strict=True):
        solution = bx.solve(policy, SHOP.env, steps=steps, progress=False, **case.reset)
        env.reset(**case.reset)
        for action in solution.actions:
            env.step(action)
        for job, (starts, times, machines) in enumerate(zip(env.starts, *case.description.values(), strict=True)):
            panel.barh(machines, times, left=starts, color=f"C{job}", edgecolor="white")
        panel.axvline(case.optimum, color="black", linestyle="--", label=f"Optimum, {case.optimum}")
        panel.set(title=f"{title}: {-solution.episode_return:,.0f}", ylabel="Machine", yticks=[])
    panel.set(xlabel="Time. Each colour is one job.")
    panel.legend(loc="upper right")
    figure.savefig(ROOT / "docs/schedule.png", dpi=100)


GAME_ROWS = {"connect-four-pettingzoo": FOUR, "connect-four-pgx": "pgx/connect_four"}

if __name__ == "__main__":
    rows = [*TASKS, *GAME_ROWS, "picture"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; default: all")
    for name in parser.parse_args().rows or rows:
        if name in TASKS:
            write_row(PAGE, "search", name, cells(name))
        elif name in GAME_ROWS:
            write_row(PAGE, "search-games", name, game_cells(GAME_ROWS[name]))
        else:
            draw_a_schedule()
